"""Datasets from users' own images, text and tables."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jflaxit.dataset.files.image_folder import ImageFolder as ImageFolder
    from jflaxit.dataset.files.image_table import ImageTable as ImageTable
    from jflaxit.dataset.files.numeric_table import NumericTable as NumericTable
    from jflaxit.dataset.files.paired_images import PairedImages as PairedImages
    from jflaxit.dataset.files.preprocessing import load_preprocessor as load_preprocessor
    from jflaxit.dataset.files.text_table import TextTable as TextTable
    from jflaxit.dataset.files.vectorizer import TextVectorizer as TextVectorizer

# Loaded on first use, so that reading one image does not import the table libraries.
_MODULES = {
    "ImageFolder": "image_folder",
    "ImageTable": "image_table",
    "NumericTable": "numeric_table",
    "PairedImages": "paired_images",
    "TextTable": "text_table",
    "TextVectorizer": "vectorizer",
    "load_preprocessor": "preprocessing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
