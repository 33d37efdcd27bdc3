"""Object-oriented trainer templates for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jflaxit.dataset import ArrayDataset, DataLoader
    from jflaxit.model import Model
    from jflaxit.optimizer import Optimizer
    from jflaxit.predict import Predictor

__version__ = "0.1.0.dev0"
__all__ = ["ArrayDataset", "DataLoader", "Model", "Optimizer", "Predictor"]

_HOMES = {
    "ArrayDataset": "dataset",
    "DataLoader": "dataset",
    "Model": "model",
    "Optimizer": "optimizer",
    "Predictor": "predict",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `jflaxit --help` does not wait for JAX.
    if name in _HOMES:
        return getattr(importlib.import_module(f"jflaxit.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
