"""The small image sets that the examples train on, read without PyTorch."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any

import numpy as np

from jflaxit.checks import checked_count
from jflaxit.dataset import cifar, copies, idx
from jflaxit.dataset.factory import DataLoadersFactory
from jflaxit.dataset.pixels import Labelled, PixelImages, TransformedImages
from jflaxit.dataset.split import split_indices


class SmallImageSet(DataLoadersFactory):
    """The official test split is the validation split, unless `valid_size` takes one from training."""

    _splits_itself = True

    def __init__(
        self,
        root: str | os.PathLike,
        batch_size: int,
        num_workers: int,
        shuffle: bool,
        *,
        size: int = 32,
        **options: Any,
    ) -> None:
        self._resize = checked_count("size", size, 1)
        super().__init__(root, batch_size, num_workers, shuffle, **options)

    @property
    def configure(self) -> dict[str, Any]:
        return {**super().configure, "size": self._resize}

    @abstractmethod
    def _read(self, root: Path) -> tuple[Labelled, Labelled]:
        """The official training and test splits, as uint8 NHWC images with their labels."""

    def build_datasets(self) -> None:
        (images, labels), test = self._read(Path(self.root or ".").expanduser())
        if self.valid_size:
            kept, held = split_indices(
                len(labels), self.valid_size, self.seed, labels, copies.in_arrays([images])
            )
            self.dataset_train = self._dataset("train", images[kept], labels[kept])
            self.dataset_valid = self._dataset("valid", images[held], labels[held])
            self.dataset_test = self._dataset("valid", *test)
        else:
            self.dataset_train = self._dataset("train", images, labels)
            self.dataset_valid = self._dataset("valid", *test)

    def _dataset(self, phase: str, images: np.ndarray, labels: np.ndarray) -> Any:
        transforms = self._own_transforms(phase)
        if transforms is None:
            return PixelImages(images, labels, self._resize)
        return TransformedImages(images, labels, transforms)


class FashionMNIST(SmallImageSet):
    """Zalando's 70,000 grey images of clothes. `sample=True` reads the small part that is in the package."""

    class_names = [
        "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
        "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
    ]  # fmt: skip

    def __init__(
        self,
        root: str | os.PathLike = "datasets/fashion_data",
        batch_size: int = 64,
        num_workers: int = -1,
        shuffle: bool = True,
        *,
        sample: bool = False,
        **options: Any,
    ) -> None:
        root = Path(__file__).with_name("fashion_sample") if sample else root
        super().__init__(root, batch_size, num_workers, shuffle, **options)

    def _read(self, root: Path) -> tuple[Labelled, Labelled]:
        return idx.read_splits(root, idx.FASHION_MNIST)


class HandMNIST(SmallImageSet):
    """MNIST's 70,000 handwritten digits."""

    class_names = [str(digit) for digit in range(10)]

    def __init__(
        self,
        root: str | os.PathLike = "datasets/hand_data",
        batch_size: int = 64,
        num_workers: int = -1,
        shuffle: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(root, batch_size, num_workers, shuffle, **options)

    def _read(self, root: Path) -> tuple[Labelled, Labelled]:
        return idx.read_splits(root, idx.MNIST)


class Cifar10(SmallImageSet):
    """CIFAR-10's 60,000 colour photos of animals and vehicles."""

    class_names = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]

    def __init__(
        self,
        root: str | os.PathLike = "datasets/cifar10",
        batch_size: int = 32,
        num_workers: int = -1,
        shuffle: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(root, batch_size, num_workers, shuffle, **options)

    def _read(self, root: Path) -> tuple[Labelled, Labelled]:
        return cifar.read_splits(root)
