"""Checks on the arrays that the logs are given."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jflaxit.errors import ConfigError


def series(tag: str, steps: Any, columns: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """`steps` and `columns` as NumPy arrays, with one value of each column for each step."""
    steps = np.asarray(steps, np.int64).reshape(-1)
    arrays = {str(key): np.asarray(column) for key, column in columns.items()}
    for key, array in arrays.items():
        if array.shape != steps.shape:
            raise ConfigError(
                f"{tag}/{key} has shape {array.shape} for {len(steps)} steps. Give one value for each step."
            )
    return steps, arrays


def single_number(name: str, value: Any) -> np.ndarray:
    """`value` as an array of shape (1,)."""
    array = np.asarray(value)
    if array.size != 1 or not np.can_cast(array.dtype, np.float64):
        found = f"has shape {array.shape}" if array.size != 1 else f"is {value!r}"
        raise ConfigError(f"{name} {found}, but a curve needs a single number. Log a mean, for example.")
    return array.reshape(1)
