"""DataLoadersFactory: a run's training, validation and test splits, and their loaders."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax

from jflaxit.dataset.loader import DataLoader
from jflaxit.errors import DataError, import_extra

SPLITS = ("train", "valid", "test")
SAMPLE_COUNT = 16
_LOADER_SETTINGS = frozenset({"batch_size", "shuffle", "num_workers", "seed", "augment", "drop_last"})

Augment = Callable[[Any, jax.Array], Any]


class DataLoadersFactory(ABC):
    """Holds the splits of a dataset. A subclass fills `dataset_train`, and the others if it has them.

    Assigning to a `dataset_*`, `batch_size`, `shuffle`, `num_workers`, `seed`, `augment` or `drop_last`
    rebuilds the loaders.
    """

    dataset_train: Any = None
    dataset_valid: Any = None
    dataset_test: Any = None
    loader_train: DataLoader = None  # type: ignore[assignment]
    loader_valid: DataLoader | None = None
    loader_test: DataLoader | None = None
    class_names: list[str] | None = None
    _resize: Any = 32
    _built = False

    def __init__(
        self,
        root: str | os.PathLike | None,
        batch_size: int,
        num_workers: int = -1,
        shuffle: bool = True,
        *,
        seed: int = 0,
        valid_size: float | None = None,
        augment: Augment | Sequence[Augment] | None = None,
        drop_last: bool = False,
    ) -> None:
        self.root, self.batch_size, self.num_workers, self.shuffle = root, batch_size, num_workers, shuffle
        self.seed, self.valid_size, self.augment, self.drop_last = seed, valid_size, augment, drop_last
        self.build_transforms()
        self.build_datasets()
        self.build_loaders()
        self._built = True

    @staticmethod
    def from_datasets(
        train: Any,
        valid: Any = None,
        test: Any = None,
        batch_size: int = 64,
        shuffle: bool = True,
        seed: int = 0,
        *,
        num_workers: int = -1,
        class_names: Sequence[str] | None = None,
        **options: Any,
    ) -> "DataLoadersFactory":
        """Make a factory from splits that are tuples of arrays, or anything else that `DataLoader` takes."""
        data = GivenDatasets((train, valid, test), batch_size, num_workers, shuffle, seed=seed, **options)
        if class_names is not None:
            data.class_names = list(class_names)
        return data

    def build_transforms(self, resize: int | None = None) -> None:
        """Fill the two transform lists. By default they resize to 32 and scale to [-1, 1]."""
        if resize is not None:
            self._resize = resize

    @cached_property
    def train_transform_list(self) -> list:
        return self._default_transforms()

    @cached_property
    def valid_transform_list(self) -> list:
        return self._default_transforms()

    def _default_transforms(self) -> list:
        # Made on first use, so that only a subclass that reads the lists needs torchvision.
        transforms = import_extra("torchvision.transforms", "torchvision")
        return [transforms.Resize(self._resize), transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]

    @abstractmethod
    def build_datasets(self) -> None:
        """Set `dataset_train`, and `dataset_valid` and `dataset_test` where they exist."""

    def build_loaders(self) -> None:
        """Make a loader for each split. Only the training split is shuffled and augmented."""
        if self.dataset_train is None:
            raise DataError(f"{type(self).__name__} has no training data. Set self.dataset_train.")
        for split in SPLITS:
            dataset = getattr(self, f"dataset_{split}")
            setattr(self, f"loader_{split}", None if dataset is None else self._make_loader(split, dataset))

    def _make_loader(self, split: str, dataset: Any) -> DataLoader:
        training = split == "train"
        steps = list(self.augment) if isinstance(self.augment, Sequence) else [self.augment]
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            shuffle=training and self.shuffle,
            drop_last=training and self.drop_last,
            seed=self.seed,
            num_workers=self.num_workers,
            batch_transform=partial(_apply_in_turn, steps) if training and self.augment else None,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if self._built and (name in _LOADER_SETTINGS or name.removeprefix("dataset_") in SPLITS):
            self.build_loaders()

    def _nsteps(self, split: str) -> int | None:
        try:
            return len(getattr(self, f"loader_{split}"))
        except TypeError:
            return None

    def _samples(self, split: str) -> Any:
        loader = getattr(self, f"loader_{split}")
        return None if loader is None else loader.peek(SAMPLE_COUNT)

    nsteps_train = property(lambda self: self._nsteps("train"), doc="Batches an epoch, or None if unknown.")
    nsteps_valid = property(lambda self: self._nsteps("valid"))
    nsteps_test = property(lambda self: self._nsteps("test"))
    samples_train = property(lambda self: self._samples("train"), doc="The split's first few samples.")
    samples_valid = property(lambda self: self._samples("valid"))
    samples_test = property(lambda self: self._samples("test"))

    @property
    def configure(self) -> dict[str, Any]:
        """The settings, as plain values for the logs."""
        return {
            "dataset_name": type(self).__name__,
            "root": None if self.root is None else str(self.root),
            "batch_size": self.batch_size,
            "shuffle": self.shuffle,
            "seed": self.seed,
            **{f"nsteps_{split}": self._nsteps(split) for split in SPLITS},
        }


def _apply_in_turn(steps: list, batch: Any, key: jax.Array) -> Any:
    for index, step in enumerate(steps):
        batch = step(batch, jax.random.fold_in(key, index))
    return batch


class GivenDatasets(DataLoadersFactory):
    """What `from_datasets` returns."""

    def __init__(self, splits: tuple[Any, Any, Any], *args: Any, **options: Any) -> None:
        self._given = splits
        super().__init__(None, *args, **options)

    def build_datasets(self) -> None:
        self.dataset_train, self.dataset_valid, self.dataset_test = self._given
