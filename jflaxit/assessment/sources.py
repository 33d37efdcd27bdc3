"""Arrays, loaders and folders as one stream of equal batches."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jflaxit.assessment.extractors import FeatureExtractor
from jflaxit.dataset.files.images import height_and_width, list_images, read_image
from jflaxit.errors import ConfigError, DataError

ValueRange = tuple[float, float]

DEFAULT_RANGE = (-1.0, 1.0)
# A linear output may overshoot [-1, 1] somewhat. Images standardised by mean and deviation go past 2.
_OVERSHOOT = 1.5
# So many images in [-1, 1] without one dark pixel means that they are not in [-1, 1].
_IMAGES_TO_JUDGE = 256


class Batches:
    """The samples of `source`, scaled for `extractor`, in batches of `batch_size` but for the last.

    Attributes:
        total: How many samples there will be, where that is known.
        float_range: The range of float samples, once given or borne out by the data.
    """

    def __init__(
        self,
        source: Any,
        extractor: FeatureExtractor,
        value_range: ValueRange | None,
        batch_size: int,
        max_samples: int | None,
    ) -> None:
        if value_range is not None and not (
            np.shape(value_range) == (2,) and value_range[0] < value_range[1]
        ):
            raise ConfigError(f"value_range must be (low, high), such as (0, 1), but is {value_range!r}.")
        if batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, but is {batch_size}.")
        if max_samples is not None and max_samples < 2:
            raise ConfigError(f"max_samples must be at least 2, but is {max_samples}.")
        self._extractor, self._batch_size, self._max_samples = extractor, batch_size, max_samples
        self._given_range = self.float_range = value_range
        self._lowest, self._floats_seen = np.inf, 0
        self.total = max_samples
        if isinstance(source, str | os.PathLike):
            paths = list_images(source)
            if not paths:
                raise DataError(f"There is no image in {source} or below it. Check the path.")
            self._pieces = self._read([paths[index] for index in self._choose(len(paths))])
        elif hasattr(source, "__array__"):
            array = np.asarray(source)  # No copy: a memory map stays on disk.
            chosen = self._choose(len(array) if array.ndim else 0)
            starts = range(0, len(chosen), batch_size)
            self._pieces = (self._scaled(array[chosen[start : start + batch_size]]) for start in starts)
        elif isinstance(source, Iterable):
            self._pieces = self._unpack(source)
        else:
            raise DataError(
                f"Cannot take images from a {type(source).__name__}. "
                "Give an array, a folder, or a loader such as datasets.loader_valid."
            )

    def __iter__(self) -> Iterator[np.ndarray]:
        waiting: list[np.ndarray] = []
        left = self._max_samples
        for piece in self._pieces:
            if waiting and piece.shape[1:] != waiting[0].shape[1:]:
                yield np.concatenate(waiting)
                waiting = []
            waiting.append(piece[:left])
            if sum(map(len, waiting)) >= self._batch_size:
                joined = np.concatenate(waiting)
                whole = len(joined) // self._batch_size
                yield from np.split(joined[: whole * self._batch_size], whole)
                waiting = [joined[whole * self._batch_size :]] if len(joined) % self._batch_size else []
            if left is not None and (left := left - len(piece)) <= 0:
                break
        self._judge_range()
        if waiting:
            yield np.concatenate(waiting)

    def _choose(self, count: int) -> np.ndarray:
        """All indices, or a seeded draw: the first of a set sorted by class would be one class."""
        self.total = min(count, self._max_samples or count)
        if self.total == count:
            return np.arange(count)
        return np.sort(np.random.default_rng(0).choice(count, self.total, replace=False))

    def _unpack(self, loader: Iterable[Any]) -> Iterator[np.ndarray]:
        for batch in loader:
            if isinstance(batch, Mapping):
                if "image" not in batch:
                    raise DataError(
                        f"A batch has the keys {list(batch)} and none is 'image'. "
                        "Pick one: (batch[key] for batch in loader)."
                    )
                batch = batch["image"]
            samples = np.asarray(batch[0] if isinstance(batch, tuple | list) and batch else batch)
            if hasattr(loader, "__getitem__") and samples.ndim == 3 and samples.shape[-1] in (1, 3):
                raise DataError(
                    f"Is an item of the shape {samples.shape} one image or a batch? Give np.stack(images), a "
                    "DataLoader of the dataset, or iter(batches)."
                )
            if samples.ndim == 0 or len(samples):
                yield self._scaled(samples)

    def _read(self, paths: list[Path]) -> Iterator[np.ndarray]:
        shape = None
        for path in paths:
            image = read_image(path, channels=self._extractor.channels)
            if self._extractor.size is not None:
                image = _resized(image, *height_and_width(self._extractor.size))
            shape = shape or image.shape
            if image.shape != shape:
                raise DataError(
                    f"{path} has the shape {image.shape} and {paths[0]} has {shape}. "
                    "Give one size for all: extractor=FeatureExtractor(function, size=...)."
                )
            yield self._from_bytes(image[None])

    def _from_bytes(self, pixels: np.ndarray) -> np.ndarray:
        low, high = DEFAULT_RANGE if self._extractor.needs_unit_range else self._given_range or DEFAULT_RANGE
        if not self._extractor.needs_unit_range:
            self.float_range = low, high
        return pixels.astype(np.float32) * np.float32((high - low) / 255) + np.float32(low)

    def _scaled(self, samples: np.ndarray) -> np.ndarray:
        """Always a copy, because a loader may reuse its buffer."""
        if samples.ndim < 2 or not np.can_cast(samples.dtype, np.float64):
            raise DataError(
                f"A batch must be numbers with a row per sample, but is {samples.dtype} of shape "
                f"{samples.shape}. Pass the images alone, without their labels."
            )
        if samples.dtype == np.uint8:
            return self._from_bytes(samples)
        if not self._extractor.needs_unit_range:
            return samples.copy()
        images = samples.astype(np.float32)
        lowest, highest = float(images.min()), float(images.max())
        if not np.isfinite([lowest, highest]).all():
            raise DataError("An image holds NaN or infinity, so it has no features. Check what made it.")
        if self._given_range is None:
            if max(-lowest, highest) > _OVERSHOOT:
                raise _unknown_range(f"go from {lowest:g} to {highest:g}")
            self._lowest = min(self._lowest, lowest)
            self._floats_seen += len(images)
            if self._floats_seen >= _IMAGES_TO_JUDGE:
                self._judge_range()
        low, high = self._given_range or DEFAULT_RANGE
        return np.clip((images - np.float32(low)) * np.float32(2 / (high - low)) - 1, -1, 1)

    def _judge_range(self) -> None:
        if self._floats_seen:
            if self._lowest >= 0:
                raise _unknown_range("have no negative value")
            self.float_range = DEFAULT_RANGE


def _unknown_range(finding: str) -> DataError:
    return DataError(
        f"Float images are taken to be in [-1, 1], but these {finding}. Say what black and white are: "
        "value_range=(0, 1), (0, 255) or (-1, 1). Undo any standardisation by mean and deviation first."
    )


def _resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Without rounding back to 8 bits, so that a folder scores as an array of the same images does."""
    from PIL import Image

    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(image, -1, 0))
    return np.stack([np.asarray(p.resize((width, height), Image.Resampling.BILINEAR)) for p in planes], -1)
