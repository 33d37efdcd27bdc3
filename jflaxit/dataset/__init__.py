"""Data loading: one loader for every kind of dataset, and factories that hold a run's splits."""

import importlib
from typing import TYPE_CHECKING, Any

from jflaxit.dataset.arrays import ArrayDataset
from jflaxit.dataset.builtin import Cifar10, FashionMNIST, HandMNIST
from jflaxit.dataset.factory import DataLoadersFactory
from jflaxit.dataset.loader import DataLoader
from jflaxit.dataset.lsun import Lsun

if TYPE_CHECKING:
    from jflaxit.dataset.files import (
        ImageFolder,
        ImageTable,
        NumericTable,
        PairedImages,
        TextTable,
        TextVectorizer,
    )

__all__ = [
    "ArrayDataset",
    "Cifar10",
    "DataLoader",
    "DataLoadersFactory",
    "FashionMNIST",
    "HandMNIST",
    "ImageFolder",
    "ImageTable",
    "Lsun",
    "NumericTable",
    "PairedImages",
    "TextTable",
    "TextVectorizer",
]


def __getattr__(name: str) -> Any:
    # The readers of users' files bring in the table libraries, so they load on first use.
    if name in __all__:
        return getattr(importlib.import_module("jflaxit.dataset.files"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
