"""DataFrames that stand for one array, whose columns count by name and not by place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jflaxit.errors import DataError


def columns_of(value: Any) -> list[str] | None:
    return list(map(str, value.columns)) if hasattr(value, "iloc") and value.ndim == 2 else None


def with_columns(value: Any, columns: Sequence[str] | None) -> Any:
    """A DataFrame with those columns in that order. Anything else is left as it is."""
    if not columns or (given := columns_of(value)) is None or given == list(columns):
        return value
    if sorted(given) != sorted(set(columns)):
        raise DataError(
            f"The table has the columns {given!r:.300}, but training had {list(columns)!r:.300}. "
            "Give the same ones or, to go by their order, table.to_numpy()."
        )
    return value.iloc[:, [given.index(name) for name in columns]]


def aligned(split: Any, training: Any) -> Any:
    """`split`, with the columns of each DataFrame among its parts as in the training split."""
    if type(split) is tuple and type(training) is tuple:
        pairs = zip(split, training, strict=False)
        parts = [aligned(with_columns(part, columns_of(like)), like) for part, like in pairs]
        is_same = all(new is old for new, old in zip(parts, split, strict=False))
        return split if is_same else (*parts, *split[len(parts) :])
    if isinstance(split, Mapping) and isinstance(training, Mapping) and split.keys() <= training.keys():
        old = tuple(split.values())
        new = aligned(old, tuple(training[key] for key in split))
        return split if new is old else dict(zip(split, new, strict=True))
    return split


def as_numbers(table: Any) -> np.ndarray:
    """NumPy would make objects of a DataFrame or Series that mixes numbers with flags, or has gaps."""
    array = np.asarray(table)
    kinds = {dtype.kind for dtype in (table.dtypes if table.ndim == 2 else [table.dtype])}
    is_numeric = array.dtype == object and kinds <= set("biuf")
    return table.to_numpy(np.float64, na_value=np.nan) if is_numeric else array
