"""Datasets that are arrays, or a selection from another dataset."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jflaxit.dataset.collate import to_numpy
from jflaxit.errors import DataError


class Arrays:
    """A pytree of arrays whose first axis counts the samples. Batches have the same structure."""

    in_memory = True

    def __init__(self, tree: Any, asnumpy: bool = True, channels_last: bool = False) -> None:
        fields, self._structure = jax.tree.flatten(_as_pytree(tree), is_leaf=lambda node: type(node) is list)
        self._fields = [
            field if isinstance(field, jax.Array) and not asnumpy else _as_array(field, channels_last)
            for field in fields
        ]
        shapes = [field.shape for field in self._fields]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise DataError(
                f"The arrays must have one row for each sample, but their shapes are {shapes[:8]}. "
                "(A tuple is read as whole arrays: give single samples as a list.)"
            )

    def __len__(self) -> int:
        return len(self._fields[0])

    def __getitem__(self, index: Any) -> Any:
        return self._structure.unflatten([field[index] for field in self._fields])

    def take_batch(self, indices: np.ndarray) -> Any:
        return self._structure.unflatten([field[indices] for field in self._fields])


def _as_pytree(tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: _as_pytree(field) for key, field in tree.items()}
    return tuple(map(_as_pytree, tree)) if type(tree) is tuple else tree


def _as_array(field: Any, channels_last: bool) -> np.ndarray:
    try:
        return to_numpy(field, channels_last, image_rank=4)
    except ValueError as error:
        raise DataError(
            f"The rows of a {type(field).__name__} differ in length, so they make no array. "
            "Pad them, or give a list of samples and a collate_fn."
        ) from error


class ArrayDataset(Arrays):
    """Arrays, or pytrees of them, with one row for each sample. A batch is a tuple with one entry for each.

    With `asnumpy=False`, JAX arrays stay on their device and are gathered there.
    """

    def __init__(self, *arrays: Any, asnumpy: bool = True) -> None:
        super().__init__(arrays, asnumpy)

    @property
    def arrays(self) -> tuple:
        return self._structure.unflatten(self._fields)


class Subset:
    """The samples of an indexable dataset at `indices`, without a copy."""

    def __init__(self, dataset: Any, indices: np.ndarray) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]
