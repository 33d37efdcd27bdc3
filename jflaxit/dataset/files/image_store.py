"""Image files as a dataset: decoded once and kept within a memory budget, read again beyond it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from jflaxit.dataset import augment, copies
from jflaxit.dataset.files.base import FileDataset
from jflaxit.dataset.files.images import (
    Size,
    StrPath,
    check_channels,
    height_and_width,
    read_image,
    refuse_turned_apart,
)
from jflaxit.dataset.pixels import to_signed_unit
from jflaxit.errors import ConfigError, JflaxitError

CACHE_MB = 1024


@dataclasses.dataclass
class ImagePreprocessor:
    """Reads image files as float32 NHWC in [-1, 1].

    `steps` describes the augmentations that evaluation needs too, such as a crop.
    """

    size: Size
    channels: int = 3
    steps: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.size = list(height_and_width(self.size))
        check_channels(self.channels)

    def __call__(self, paths: StrPath | Iterable[StrPath]) -> np.ndarray:
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        pixels = np.array([read_image(path, self.size, self.channels) for path in paths], np.uint8)
        images = to_signed_unit(pixels.reshape(-1, *height_and_width(self.size), self.channels))
        chain = augment.Compose(getattr(augment, step["name"])(**step["settings"]) for step in self.steps)
        return np.asarray(chain.evaluate(images))


@dataclasses.dataclass
class Pictures:
    """One image of every sample: the inputs, or a pair's targets."""

    paths: Sequence[str]
    channels: int
    half: str | None = None
    where: Callable[[int], str] | None = None  # The cell of a table that named a file.


class ImageFiles:
    """Gives `(*images, labels)` for the `rows` of some pictures. Labels are optional.

    A fixed share of the samples is cached. Evicting the oldest would score fewer hits under shuffling.
    """

    def __init__(
        self, pictures: list[Pictures], labels: np.ndarray | None, rows: np.ndarray, size: Size, budget: float
    ) -> None:
        self._pictures, self._rows, self._size = pictures, rows, height_and_width(size)
        self.labels = None if labels is None else labels[rows]
        sample_bytes = self._size[0] * self._size[1] * sum(each.channels for each in pictures)
        kept = int(min(len(rows), budget / sample_bytes))
        self.cache_bytes = kept * sample_bytes
        self._caches = [np.empty((kept, *self._size, each.channels), np.uint8) for each in pictures]
        self._filled = np.zeros((len(pictures), len(rows)), bool)

    @property
    def paths(self) -> list[str]:
        """Each sample's (input) file."""
        return [self._pictures[0].paths[row] for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(array[0] for array in self.take_batch(np.array([range(len(self))[index]])))

    def take_batch(self, indices: np.ndarray) -> tuple[np.ndarray, ...]:
        images = [to_signed_unit(self._pixels(part, indices)) for part in range(len(self._pictures))]
        return (*images,) if self.labels is None else (*images, self.labels[indices])

    def _pixels(self, part: int, indices: np.ndarray) -> np.ndarray:
        cache, filled = self._caches[part], self._filled[part]
        if filled[indices].all():
            return cache[indices]
        pixels = np.empty((len(indices), *cache.shape[1:]), np.uint8)
        for place, index in enumerate(indices.tolist()):
            pixels[place] = cache[index] if filled[index] else self._decode(self._pictures[part], index)
            if index < len(cache) and not filled[index]:
                cache[index] = pixels[place]
                filled[index] = True  # After the pixels, so that other threads need no lock.
        return pixels

    def _decode(self, pictures: Pictures, index: int) -> np.ndarray:
        row = self._rows[index]
        try:
            pixels = read_image(pictures.paths[row], self._size, pictures.channels, half=pictures.half)
            if pictures is not self._pictures[0] and not pictures.half:
                refuse_turned_apart(self._pictures[0].paths[row], pictures.paths[row])
            return pixels
        except JflaxitError as error:
            if pictures.where is None:
                raise
            raise type(error)(f"{pictures.where(row)}: {error}") from error


Samples = tuple[list[Pictures], np.ndarray | None]


class ImageDataset(FileDataset):
    """The base of the datasets of image files."""

    size: tuple[int, int]
    channels: int
    cache_mb: float

    def _set_format(self, size: Size, channels: int, cache_mb: float) -> None:
        check_channels(channels)
        if not isinstance(cache_mb, Real) or not float(cache_mb) >= 0:
            raise ConfigError(f"cache_mb must be 0 or more, but is {cache_mb!r}.")
        self.size, self.channels, self.cache_mb = height_and_width(size), channels, cache_mb

    def _copies(self, pictures: list[Pictures]) -> np.ndarray | None:
        return copies.in_files(pictures[0].paths)

    def _set_samples(self, found: dict[str, Samples]) -> None:
        """Make the splits. They share the budget, and training comes first."""
        count = {split: len(pictures[0].paths) for split, (pictures, _) in found.items()}
        training, labels = found["train"]
        held = self._hold_out(count["train"], labels, "valid" in found, lambda: self._copies(training))
        parts = {split: (*found["train"], rows) for split, rows in held.items()}
        parts |= {split: (*found[split], np.arange(count[split])) for split in found if split != "train"}
        budget = self.cache_mb * 2**20
        for split, (pictures, labels, rows) in parts.items():
            dataset = ImageFiles(pictures, labels, rows, self.size, budget)
            budget -= dataset.cache_bytes
            self._set_splits({split: dataset})

    @property
    def preprocessor(self) -> ImagePreprocessor:  # type: ignore[override]
        fixed = augment.Compose(self.augment).fixed_steps
        steps = [{"name": type(step).__name__, "settings": dataclasses.asdict(step)} for step in fixed]
        return ImagePreprocessor(self.size, self.channels, steps)

    @property
    def configure(self) -> dict[str, Any]:
        return {**super().configure, "size": "{}x{}".format(*self.size), "channels": self.channels}
