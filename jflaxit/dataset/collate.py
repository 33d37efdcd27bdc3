"""Turn samples of any library into batches of NumPy arrays."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from jflaxit.dataset.frames import as_numbers
from jflaxit.errors import DataError

_SCALARS = (int, float, complex, str, bytes, np.generic)
_TARGET_KEYS = ("label", "labels", "target", "targets", "y")


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` for an optional library, which is already imported if it made the value."""
    loaded = sys.modules.get(module)
    for name in classes if loaded else ():  # noqa: SIM110 (this runs for every field of every sample)
        if isinstance(value, getattr(loaded, name, ())):
            return True
    return False


def map_fields(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """Apply `function` to the matching fields of samples.

    Unlike `jax.tree.map` this keeps a dict's order, and takes a list of numbers as one field.
    """
    if isinstance(first, (np.ndarray, *_SCALARS)):
        return function(first, *rest)
    if first is None:
        _require_alike(first, rest, lambda other: other is None)
        return None
    if isinstance(first, Mapping):
        _require_alike(first, rest, lambda other: isinstance(other, Mapping) and other.keys() == first.keys())
        return {key: map_fields(function, first[key], *(other[key] for other in rest)) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and not _holds_plain_values(first)):
        _require_alike(
            first, rest, lambda other: isinstance(other, tuple | list) and len(other) == len(first)
        )
        fields = [map_fields(function, *values) for values in zip(first, *rest, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if is_pytree(first) and not isinstance(first, list):
        return jax.tree.map(function, first, *rest)
    return function(first, *rest)


def target_of(batch: Mapping[str, Any]) -> Any:
    return next((batch[key] for key in _TARGET_KEYS if key in batch), None)


def inputs_among(batch: Any) -> Any:
    """All but the targets."""
    if isinstance(batch, Mapping):
        return {key: part for key, part in batch.items() if key not in _TARGET_KEYS} or batch
    return batch[:-1] if type(batch) in (tuple, list) and len(batch) > 1 else batch


def is_pytree(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])


def _holds_plain_values(values: list) -> bool:
    """Whether a list is an array written out, rather than a record such as `[features, label]`."""
    if not values:
        return True
    first, last = values[0], values[-1]
    if isinstance(first, list):
        return isinstance(last, list) and _holds_plain_values(first)
    both_scalars = isinstance(first, _SCALARS) and isinstance(last, _SCALARS)
    return both_scalars and isinstance(first, str) == isinstance(last, str)


def _require_alike(first: Any, rest: Sequence[Any], alike: Callable[[Any], bool]) -> None:
    for other in rest:
        if not alike(other):
            raise DataError(
                f"Samples of one batch have different fields: {first!r:.200} and {other!r:.200}. "
                "Give every sample the same structure, or pass a collate_fn."
            )


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything but plain values, and keep every container's type and order."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([_map_leaves(function, field) for field in tree])
    if kind is dict:
        return {key: _map_leaves(function, field) for key, field in tree.items()}
    if isinstance(tree, _SCALARS):
        return tree
    return (
        function(tree)
        if kind is np.ndarray or is_a(tree, "torch", "Tensor")
        else jax.tree.map(function, tree)
    )


def detach(sample: Any) -> Any:
    """Copy a sample's arrays and keep their types, because the dataset may reuse them for the next one."""
    return _map_leaves(_copy, sample)


def _copy(field: Any) -> Any:
    if isinstance(field, np.ndarray):
        return field.copy()
    return field.clone() if is_a(field, "torch", "Tensor") else field


def refuse_if_not_plain(field: Any) -> None:
    """NumPy would give up the values under a mask, and wrap a sparse matrix as a single object."""
    if is_a(field, "numpy.ma", "MaskedArray") and field.mask.any():
        raise DataError(
            "An array has masked values. Use array.filled(value), and array.mask as a further part."
        )
    if is_a(field, "scipy.sparse", "spmatrix", "sparray"):
        raise DataError("A matrix is sparse. Use matrix.toarray(), or a dataset that does so for each row.")


def to_numpy(field: Any, channels_last: bool | None, image_rank: int = 3) -> np.ndarray:
    """Convert one field. Only a PyTorch tensor is ever transposed, and only if it is known to be an image."""
    if isinstance(field, Image.Image):
        pixels = np.asarray(field)
        return pixels[..., None] if pixels.ndim == 2 else pixels
    if is_a(field, "pandas", "DataFrame", "Series"):
        return as_numbers(field)
    if not is_a(field, "torch", "Tensor"):
        refuse_if_not_plain(field)
        return np.asarray(field)
    if channels_last is None:
        channels_last = is_a(field, "torchvision.tv_tensors", "Image")
    if field.dtype == sys.modules["torch"].bfloat16:  # NumPy has no such type of its own.
        array = field.float().numpy(force=True).astype(jax.numpy.bfloat16)
    else:
        array = field.numpy(force=True)
    if channels_last and array.ndim >= image_rank:
        return array.swapaxes(-3, -2).swapaxes(-2, -1)
    return array


def collate(samples: Sequence[Any], channels_last: bool | None = None) -> Any:
    """Stack samples along a new first axis."""

    def stack(*fields: Any) -> np.ndarray:
        if any(field is None for field in fields):
            raise DataError("A field is None in some samples only. Fill it in, or pass a collate_fn.")
        if isinstance(fields[0], bytes):  # NumPy's own bytes type drops trailing zeros.
            return np.array(fields, dtype=object)
        try:
            if type(fields[0]) is not np.ndarray and not isinstance(fields[0], _SCALARS):
                fields = tuple(to_numpy(field, channels_last) for field in fields)
            return np.array(fields)
        except DataError:
            raise
        except ValueError as error:
            raise uneven_shapes(fields) from error

    return map_fields(stack, *samples)


def uneven_shapes(fields: Sequence[Any]) -> DataError:
    shapes = sorted({np.array(field, dtype=object).shape for field in fields})
    return DataError(
        f"Samples of one batch differ in shape: {', '.join(map(str, shapes[:4]))}. Resize or pad them, or "
        "pass a collate_fn. If they are batches already, pass batch_size=None. If they are whole arrays, "
        "give them as a tuple, (x, y): a list is read as samples."
    )


def adopt(batch: Any, channels_last: bool | None = None) -> Any:
    """Convert the tensors of a batch that other code made, and copy what that code could overwrite."""

    def convert(field: Any) -> Any:
        if isinstance(field, Mapping):  # Such as a tokenizer's result, which is no pytree.
            return _map_leaves(convert, dict(field))
        if isinstance(field, jax.Array) or not hasattr(field, "__array__"):
            return field
        return np.array(to_numpy(field, channels_last, image_rank=4), order="C")

    return _map_leaves(convert, batch)


def adopt_ready_batch(batch: Any, channels_last: bool | None = None) -> Any:
    """Like `adopt`, for a dataset that gives batches: its lists of numbers become arrays too."""

    def convert(field: Any) -> Any:
        return collate(field) if isinstance(field, list) and field else field

    return map_fields(convert, adopt(batch, channels_last))


def take_rows(batch: Any, rows: Callable[[int], slice]) -> Any:
    """Cut every array of a batch to `rows(its length)`."""
    return _map_leaves(lambda field: field[rows(len(field))] if np.ndim(field) else field, batch)
