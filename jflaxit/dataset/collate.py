"""Turn samples of any library into batches of NumPy arrays."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from jflaxit.errors import DataError

_SCALARS = (int, float, complex, str, bytes, np.generic)


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` for an optional library, which is already imported if it made the value."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in classes))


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
        _require_alike(first, rest, lambda other: isinstance(other, tuple | list) and len(other) == len(first))
        fields = [map_fields(function, *values) for values in zip(first, *rest, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if not jax.tree_util.all_leaves([first]) and not isinstance(first, list):
        return jax.tree.map(function, first, *rest)
    return function(first, *rest)


def _holds_plain_values(values: list) -> bool:
    """Whether a list is an array written out, rather than a record such as `[features, label]`."""
    if not values:
        return True
    if isinstance(values[0], list):
        return isinstance(values[-1], list) and _holds_plain_values(values[0])
    return isinstance(values[0], _SCALARS) and (
        isinstance(values[-1], _SCALARS) and isinstance(values[0], str) == isinstance(values[-1], str)
    )


def _require_alike(first: Any, rest: Sequence[Any], alike: Callable[[Any], bool]) -> None:
    for other in rest:
        if not alike(other):
            raise DataError(
                f"Samples of one batch have different fields: {first!r:.200} and {other!r:.200}. "
                "Give every sample the same structure, or pass a collate_fn."
            )


def detach(sample: Any) -> Any:
    """Copy a sample's arrays and keep their types, because the dataset may reuse them for the next one."""
    if isinstance(sample, _SCALARS):
        return sample
    if isinstance(sample, np.ndarray):
        return sample.copy()
    if isinstance(sample, list):
        return [detach(field) for field in sample]
    if is_a(sample, "torch", "Tensor"):
        return sample.clone()
    if type(sample) is dict:
        return {key: detach(field) for key, field in sample.items()}
    if type(sample) is tuple:
        return tuple(detach(field) for field in sample)
    leaves, structure = jax.tree.flatten(sample)
    return sample if jax.tree_util.all_leaves([sample]) else structure.unflatten(map(detach, leaves))


def to_numpy(field: Any, channels_last: bool | None, image_rank: int = 3) -> Any:
    """Convert one field. Only a PyTorch tensor is ever transposed."""
    if isinstance(field, Image.Image):
        pixels = np.asarray(field)
        return pixels[..., None] if pixels.ndim == 2 else pixels
    if not is_a(field, "torch", "Tensor"):
        return np.asarray(field)
    if channels_last is None:
        channels_last = is_a(field, "torchvision.tv_tensors", "Image")
    if field.dtype == sys.modules["torch"].bfloat16:
        array = field.float().numpy(force=True).astype(jax.numpy.bfloat16)
    else:
        array = field.numpy(force=True)
    return np.moveaxis(array, -3, -1) if channels_last and array.ndim == image_rank else array


def collate(samples: Sequence[Any], channels_last: bool | None = None) -> Any:
    """Stack samples along a new first axis."""

    def stack(*fields: Any) -> np.ndarray:
        if any(field is None for field in fields):
            raise DataError("A field is None in some samples only. Fill it in, or pass a collate_fn.")
        if isinstance(fields[0], bytes):  # NumPy's own bytes type drops trailing zeros.
            return np.array(fields, dtype=object)
        arrays = [to_numpy(field, channels_last) for field in fields]
        shapes = {array.shape for array in arrays}
        if len(shapes) > 1:
            raise DataError(
                f"Samples of one batch have different shapes: {sorted(shapes)[:4]}. Resize or pad them, or "
                "pass a collate_fn. (A list is read as samples: give whole arrays as a tuple, (x, y).)"
            )
        return np.array(arrays)

    return map_fields(stack, *samples)


def adopt(batch: Any, channels_last: bool | None = None) -> Any:
    """Convert a batch that other code put together, copying what that code could overwrite."""

    def convert(field: Any) -> Any:
        return field if isinstance(field, jax.Array) else np.array(to_numpy(field, channels_last, 4), order="C")

    return map_fields(convert, batch)
