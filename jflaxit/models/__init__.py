"""Ready networks, and pretrained weights for them."""

from jflaxit.models.inception import InceptionV3
from jflaxit.models.torch_weights import hub_weights, load_torch_weights

__all__ = ["InceptionV3", "hub_weights", "load_torch_weights"]
