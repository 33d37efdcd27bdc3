"""A Flax module with what training needs around it."""

from jflaxit.model.model import Model
from jflaxit.model.parameters import Parameters

__all__ = ["Model", "Parameters"]
