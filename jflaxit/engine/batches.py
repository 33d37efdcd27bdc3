"""A batch, or any arguments, as arrays for a compiled step plus the rest, which the step is compiled for."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jflaxit.checks import holds_numbers
from jflaxit.dataset.collate import inputs_among, target_of
from jflaxit.dataset.narrowing import narrowed
from jflaxit.dataset.rows import Rows
from jflaxit.engine.values import Same
from jflaxit.language import is_dict

_ARRAY = object()


class NotAnArray:
    """Stands in a step for a part of a batch, such as file names, that cannot go to a device."""

    def __repr__(self) -> str:
        # JAX's error shows this.
        return "a part of the batch that holds text or dates; turn those into numbers, as NumericTable does"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This part of the batch is not numeric, so a step cannot use it (.{name}). Give arrays, "
            "in tuples, dicts or namedtuples."
        )


_NOT_AN_ARRAY = NotAnArray()


def _is_kept(dtype: np.dtype) -> bool:
    """Whether values of this type go to a device as they are."""
    return dtype.kind in "biuf" and dtype.isnative and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _narrowed(array: np.ndarray) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    return array if dtype == array.dtype else narrowed(array, dtype)


class Batch:
    def __init__(self, tree: Any, *, is_data: bool = True) -> None:
        """In data, Python numbers become arrays and text is left out; in arguments, both are constants."""
        leaves, self._structure = jax.tree.flatten(tree)
        self.arrays: list[Any] = []
        self._constants: list[Any] = []
        for leaf in leaves:
            is_ready = isinstance(leaf, jax.Array) or (type(leaf) is Rows and _is_kept(leaf.dtype))
            if isinstance(leaf, np.generic) or (is_data and not is_ready):
                leaf = np.asarray(leaf)
            if isinstance(leaf, np.ndarray) and holds_numbers(leaf):
                self.arrays.append(_narrowed(leaf))
            elif is_ready:
                self.arrays.append(leaf)
            else:
                self._constants.append(_NOT_AN_ARRAY if is_data else leaf)
                continue
            self._constants.append(_ARRAY)
        self.signature = (
            self._structure,
            [(array.shape, array.dtype) for array in self.arrays],
            None if is_data else [_token(constant) for constant in self._constants],
        )

    @property
    def samples(self) -> int:
        lengths = {len(array) for array in self.arrays if array.ndim}
        return self._packed_samples() if len(lengths) > 1 else max(lengths, default=1)

    def _packed_samples(self) -> int:
        """Where the inputs or the targets are packed, as tokens or a graph's nodes are, the others count."""
        tree = self.rebuild(self.arrays)
        is_data, parts = self.signature[2] is None, [tree]
        if is_data and isinstance(tree, tuple | list):
            parts = list(tree[:2])
        elif is_data and is_dict(tree) and getattr(target := target_of(tree), "shape", None):
            parts = [inputs_among(tree), target]
        lengths = (
            [len(leaf) for leaf in jax.tree.leaves(part) if getattr(leaf, "ndim", 0)] for part in parts
        )
        return min((each[0] for each in lengths if each), default=1)

    def detach(self) -> Batch:
        """Copy NumPy arrays: a device may read them in place, after their owner has refilled them."""
        self.arrays = [array if isinstance(array, jax.Array) else np.array(array) for array in self.arrays]
        return self

    def rebuild(self, arrays: Iterable[Any]) -> Any:
        given = iter(arrays)
        return jax.tree.unflatten(
            self._structure, [next(given) if c is _ARRAY else c for c in self._constants]
        )


def _token(constant: Any) -> Any:
    return (type(constant), constant) if isinstance(constant, int | float | str) else Same(constant)
