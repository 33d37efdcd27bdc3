"""Casts to the narrower types that JAX computes in, unless that would change what the numbers say."""

from typing import Any

import numpy as np

from jflaxit.errors import DataError

#: From here on, float32 cannot tell whole numbers apart.
FLOAT32_EXACT = 2**24
# Neighbours are blurred if they are typically fewer than this many float32 values apart.
_LEAST_STEPS, _LEAST_PAIRS = 10, 3


def narrowed(array: np.ndarray, dtype: Any) -> np.ndarray:
    narrow = array.astype(dtype)
    if narrow.dtype.kind in "iu" and (narrow != array).any():
        raise DataError(
            f"A batch holds the integer {array[narrow != array][0]}, which does not fit in {narrow.dtype}. "
            "Map such values to smaller ids, or set JAX_ENABLE_X64=1."
        )
    if narrow.dtype == np.float32 and array.itemsize > 4 and array.dtype.kind == "f" and array.size:
        _refuse_blurred(array, narrow)
    return narrow


def _refuse_blurred(array: np.ndarray, narrow: np.ndarray) -> None:
    """Large values that lie close together, such as timestamps, would all become the same few."""
    if max(np.fmax.reduce(narrow, None), -np.fmin.reduce(narrow, None)) < FLOAT32_EXACT:
        return
    large = np.where(np.isfinite(narrow) & (abs(narrow) >= FLOAT32_EXACT), array, np.nan)
    for axis in range(array.ndim):
        first, second = np.delete(large, -1, axis), np.delete(large, 0, axis)
        steps = abs(second - first) / np.spacing(abs(first).astype(np.float32))
        is_close = (steps > 0) & (steps < _LEAST_STEPS)
        # Each column counts by itself, or the amounts in one would hide the timestamps in another.
        rows = tuple(range(array.ndim - 1)) if axis < array.ndim - 1 else None
        close = is_close.sum(rows)
        if ((close >= _LEAST_PAIRS) & (2 * close > (steps > 0).sum(rows))).any():
            raise DataError(
                f"A batch holds numbers such as {first[is_close][0]} and {second[is_close][0]}, whose "
                "differences float32 would lose. Subtract an offset first, or set JAX_ENABLE_X64=1. If those "
                'digits do not matter, convert them yourself, .astype("float32"), or leave that part out.'
            )
