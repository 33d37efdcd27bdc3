"""Ready networks, and pretrained weights for them."""

from jflaxit.models.building import build
from jflaxit.models.inception import InceptionV3
from jflaxit.models.resnet import ResNet18, ResNet50
from jflaxit.models.small import ConvNet, TableNet, TextNet
from jflaxit.models.torch_weights import hub_weights, load_torch_weights

__all__ = [
    "ConvNet",
    "InceptionV3",
    "ResNet18",
    "ResNet50",
    "TableNet",
    "TextNet",
    "build",
    "hub_weights",
    "load_torch_weights",
]
