"""What is particular to the datasets of Hugging Face and tf.data. Neither is imported here."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jflaxit.dataset.collate import is_a, map_fields, uneven_shapes
from jflaxit.dataset.narrowing import FLOAT32_EXACT
from jflaxit.errors import DataError

_TF_CHUNK_BYTES = 2**20


class HuggingFaceRows:
    """Reads a batch of a `datasets.Dataset` with one Arrow query."""

    def __init__(self, dataset: Any) -> None:
        chosen = dataset.format
        columns = None if chosen["output_all_columns"] else chosen["columns"]
        self.dataset = dataset.with_format("numpy", columns=columns)
        # That format gives all floats, and whole numbers with gaps, as float32.
        wide = [name for name in columns or dataset.column_names if _exceeds_float32(dataset, name)]
        self._wide = dataset.with_format("arrow", columns=wide) if wide else None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.dataset[index]

    def take_batch(self, indices: np.ndarray) -> dict[str, Any]:
        batch = {name: self._checked(name, column) for name, column in self.dataset[indices].items()}
        if self._wide is not None:
            table = self._wide[indices]
            batch |= {name: table[name].to_numpy() for name in table.column_names}
        return batch

    def _checked(self, name: str, column: np.ndarray) -> Any:
        if column.dtype == object and isinstance(column[0], np.ndarray):
            raise DataError(f"Column {name!r}: {uneven_shapes(column)}")  # type: ignore[arg-type]
        if column.dtype == object and isinstance(column[0], dict):
            return map_fields(lambda *fields: np.array(fields), *column)
        feature = self.dataset.features[name]
        if is_a(feature, "datasets", "ClassLabel") and column.dtype.kind != "i":
            raise DataError(f"Column {name!r} has a missing label. Filter such rows out.")
        return column[..., None] if is_a(feature, "datasets", "Image") and column.ndim == 3 else column


def _exceeds_float32(dataset: Any, name: str) -> bool:
    if getattr(dataset.features[name], "dtype", None) not in ("float64", "int64"):
        return False
    return bool((abs(dataset.data[name].to_numpy()) >= FLOAT32_EXACT).any())


def is_tf_data(dataset: Any) -> bool:
    return "tensorflow" in sys.modules and isinstance(dataset, sys.modules["tensorflow"].data.Dataset)


def has_batch_stage(dataset: Any) -> bool:
    """Of a `tf.data.Dataset`. With `drop_remainder`, its shapes do not show that."""
    stage = type(dataset).__name__
    return "Unbatch" not in stage and ("Batch" in stage or any(map(has_batch_stage, dataset._inputs())))


def skips_after_reshuffling(dataset: Any, has_skipped: bool = False) -> bool:
    """Of a `tf.data.Dataset`: whether it is one side of a split that is drawn anew at each pass."""
    if "Cache" in type(dataset).__name__:
        return False
    if has_skipped and getattr(dataset, "_reshuffle_each_iteration", False):
        return True
    has_skipped = has_skipped or "Skip" in type(dataset).__name__
    return any(skips_after_reshuffling(each, has_skipped) for each in dataset._inputs())


class TfSamples:
    """The elements of a `tf.data.Dataset` as NumPy arrays."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        count = int(self.dataset.cardinality())
        if count < 0:
            raise TypeError("This tf.data pipeline's length is unknown or infinite.")
        return count

    def __iter__(self) -> Iterator[Any]:
        specs = jax.tree.leaves(self.dataset.element_spec)
        if not all(
            is_a(spec, "tensorflow", "TensorSpec") and spec.shape.is_fully_defined() for spec in specs
        ):
            yield from self.dataset.as_numpy_iterator()
            return
        # Leaving TensorFlow's runtime costs far more than an element does, so they come out in chunks.
        element_bytes = sum(spec.shape.num_elements() * spec.dtype.size for spec in specs)
        size = min(256, _TF_CHUNK_BYTES // max(element_bytes, 1) + 1)
        for chunk in self.dataset.batch(size).as_numpy_iterator():
            columns, structure = jax.tree.flatten(chunk)
            yield from (jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True))
