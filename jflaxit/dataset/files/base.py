"""What the datasets from users' files share: a held-out part, and preprocessing that can be saved."""

import dataclasses
import json
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jflaxit.dataset.factory import DataLoadersFactory
from jflaxit.dataset.files.table import Column, Table, read_table
from jflaxit.dataset.split import checksum_of, split_indices
from jflaxit.errors import DataError


class FileDataset(DataLoadersFactory):
    """`preprocessor` turns raw inputs into a model's input, just as it did the training data."""

    preprocessor: Any
    _splits_itself = True

    @property
    def num_class(self) -> int | None:
        return None if self.class_names is None else len(self.class_names)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """The preprocessor and the class names as JSON-able data, which `load_preprocessor` reads."""
        return {
            "preprocessor": type(self.preprocessor).__name__,
            "settings": dataclasses.asdict(self.preprocessor),
            "class_names": self.class_names,
        }

    @property
    def configure(self) -> dict[str, Any]:
        return {**super().configure, "num_class": self.num_class}

    @property
    def _meaning(self) -> dict[str, Any]:
        return super()._meaning | self._encoding

    @cached_property
    def _encoding(self) -> dict[str, int]:
        """A checksum of each part of the preprocessor but its augmentations, which can be replaced."""
        text = json.dumps(self.preprocessing["settings"])
        parts = json.loads(text, parse_float=lambda x: f"{float(x):.6g}")  # Machines round means differently.
        return {
            name: zlib.crc32(json.dumps(part).encode()) for name, part in parts.items() if name != "steps"
        }

    def _hold_out(
        self,
        count: int,
        labels: np.ndarray | None,
        has_valid: bool,
        find_copies: Callable[[], np.ndarray | None],
    ) -> dict[str, np.ndarray]:
        """The rows of the main source that each split gets."""
        if has_valid or not self.valid_size:
            return {"train": np.arange(count)}
        train, valid = split_indices(count, self.valid_size, self.seed, labels, find_copies())
        self._held_out = checksum_of(valid)
        return {"train": train, "valid": valid}

    def _set_splits(self, datasets: dict[str, Any]) -> None:
        for split, dataset in datasets.items():
            setattr(self, f"dataset_{split}", dataset)


class TableDataset(FileDataset):
    """Reads a main table, and the validation and test tables if the user has them."""

    label: Column

    def __init__(self, table: Any, valid: Any, test: Any, root: Any, batch_size: int, **options: Any) -> None:
        self._sources = {"train": table, "valid": valid, "test": test}
        super().__init__(root, batch_size, **options)

    @property
    def _meaning(self) -> dict[str, Any]:
        return super()._meaning | {"label column": str(self.label)}

    def _read_tables(self, needed: Sequence[Column]) -> dict[str, Table]:
        if self._sources["train"] is None:
            raise DataError("table is None. Pass a file's path or a DataFrame.")
        return {
            split: read_table(given, needed) for split, given in self._sources.items() if given is not None
        }

    def _set_arrays(self, arrays: dict[str, tuple[np.ndarray, ...]], rows: dict[str, np.ndarray]) -> None:
        parts = {split: tuple(array[chosen] for array in arrays["train"]) for split, chosen in rows.items()}
        self._set_splits(arrays | parts)
