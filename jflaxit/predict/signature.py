"""The arrays of a batch that a model's output depends on, and how to find them in what a user gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jflaxit.checks import holds_numbers
from jflaxit.dataset.collate import to_numpy
from jflaxit.dataset.frames import columns_of, with_columns
from jflaxit.dataset.narrowing import narrowed
from jflaxit.errors import DataError, HookError

_ONE_ROW_EACH = "Override predict_step(self, batch) to return one row of a fixed shape for each sample."


class Field(NamedTuple):
    #: Its place in a batch: "0" for a tuple's first array, "0/mask" in a dict there.
    name: str
    #: Of one sample.
    shape: tuple[int, ...]
    dtype: str
    #: Their names, if training had it as a DataFrame.
    columns: list[str] | None = None


def by_name(tree: Any, is_leaf: Any = None) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree, is_leaf)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _are_columns_of(table: Any, fields: Sequence[Field]) -> bool:
    """Whether training took such a DataFrame as a dict of columns. A tuple's parts are named by digits."""
    if not (columns := columns_of(table)):
        return False
    return all(field.name in columns and not field.shape and not field.name.isdigit() for field in fields)


def pick(fields: Sequence[Field], given: Any, any_size: bool = False) -> list[np.ndarray]:
    """The array for each field, from a whole batch or its first part. `any_size` checks only their ranks."""
    if _are_columns_of(given, fields):
        given = dict(given)
    for found in by_name(given), by_name((given,)):
        if len(fields) == 1 and list(found) == [""]:
            found = {fields[0].name: given}
        if all(field.name in found for field in fields):
            return [_fitted(field, found[field.name], any_size) for field in fields]
    raise DataError(
        f"The model's output depends on the parts {[field.name for field in fields]} of a batch, but this "
        f"has {list(by_name(given))[:8]}. Give a tuple or dict laid out like a training batch."
    )


def _fitted(field: Field, given: Any, any_size: bool) -> np.ndarray:
    array = to_numpy(with_columns(given, field.columns), channels_last=False)
    wanted = f"The model takes {field.dtype} of shape {('N', *field.shape)}".replace("'", "")
    if not holds_numbers(array):
        raise DataError(f"{wanted}, not text, paths or uneven rows. Encode the inputs as in training.")
    if array.ndim != 1 + len(field.shape) or not (any_size or array.shape[1:] == field.shape):
        advice = (
            "Add the batch axis: x[None]." if array.shape == field.shape else "Shape them as in training."
        )
        raise DataError(f"{wanted}, but the inputs have the shape {array.shape}. {advice}")
    dtype = jax.numpy.dtype(field.dtype)
    if array.dtype == dtype:
        return array
    if array.dtype == np.uint8 and array.ndim == 4 and dtype.kind not in "iu":
        raise DataError(f"{wanted}, but these are 8-bit pixels. Scale them as in training.")
    cast = narrowed(array, dtype) if dtype.kind == "f" else array.astype(dtype)
    if dtype.kind in "iub" and (cast != array).any():
        raise DataError(
            f"{wanted}, but the inputs hold {array[cast != array][0]}. Encode them as in training."
        )
    return cast


def batch_size_for(fields: Sequence[Field]) -> int:
    """A power of two that keeps a layer's activations near the processor's cache."""
    numbers = max(sum(int(np.prod(field.shape)) for field in fields), 1)
    return min(max(2 ** (19 - numbers.bit_length()), 8), 256)


def by_sample(output: Any, rows: int) -> Any:
    """A batch's output, once it is sure to have a row for each sample. A single number is left as it is."""

    def checked(part: np.ndarray) -> np.ndarray:
        if part.ndim == 0 or len(part) == rows:
            return part
        if rows == 1:  # The network ends in squeeze().
            return part[None]
        raise HookError(f"{rows} samples give an output of the shape {part.shape}. {_ONE_ROW_EACH}")

    return jax.tree.map(checked, output)


def joined(outputs: list[Any]) -> Any:
    """The outputs of all batches, in order."""

    def join(*parts: Any) -> np.ndarray:
        if len(shapes := sorted({np.shape(part)[1:] for part in parts})) > 1:
            raise HookError(
                f"An output's rows have the shape {shapes[0]} in one batch and {shapes[1]} in another. "
                + _ONE_ROW_EACH
            )
        return np.concatenate([np.atleast_1d(part) for part in parts])

    return jax.tree.map(join, *outputs)
