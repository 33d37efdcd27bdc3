"""Tell the kinds of dataset apart, and give each the one interface that the loader reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jflaxit.dataset.arrays import Arrays, Subset
from jflaxit.dataset.collate import collate, detach
from jflaxit.errors import DataError


@dataclass
class Indexed:
    dataset: Any
    collate_fn: Callable | None
    rows: np.ndarray | None = None

    def read(self, indices: np.ndarray) -> Any:
        if self.rows is not None:
            indices = self.rows[indices]
        if self.collate_fn is None and hasattr(self.dataset, "take_batch"):
            return self.dataset.take_batch(indices)
        return (self.collate_fn or collate)([detach(self.dataset[i]) for i in indices.tolist()])

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)


def open_source(dataset: Any, collate_fn: Callable | None) -> Indexed:
    rows = None
    if isinstance(dataset, Subset):
        dataset, rows = dataset.dataset, dataset.indices
    if isinstance(dataset, tuple | Mapping | np.ndarray | jax.Array):
        dataset = Arrays(dataset)
    if not hasattr(dataset, "__len__"):
        raise DataError(f"A {type(dataset).__name__} is not a dataset.")
    return Indexed(dataset, collate_fn, rows)
