"""Bring a dataset's preprocessing back from its saved form, without the dataset."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jflaxit.dataset.files.features import FeatureEncoder
from jflaxit.dataset.files.image_store import ImagePreprocessor
from jflaxit.dataset.files.vectorizer import TextVectorizer
from jflaxit.errors import DataError

_PREPROCESSORS = {kind.__name__: kind for kind in (FeatureEncoder, ImagePreprocessor, TextVectorizer)}


def load_preprocessor(preprocessing: Mapping[str, Any]) -> Callable[[Any], np.ndarray]:
    """The `preprocessor` that a dataset's `preprocessing` describes.

    It takes image paths, texts or a table, as the dataset did, and returns the model's input.
    """
    try:
        return _PREPROCESSORS[preprocessing["preprocessor"]](**preprocessing["settings"])
    except (KeyError, TypeError) as error:
        raise DataError(
            f"This is not the `preprocessing` of a dataset ({error!r}). Save it again."
        ) from error
