"""Labelled images held as 8-bit pixels, which take a quarter of the memory of their batches."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

Labelled = tuple[np.ndarray, np.ndarray]

_RESIZED_BYTES = 512 * 2**20
_RESIZE_CHUNK = 256


def resize_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 NHWC images to `size` square, with the bits that Pillow's bilinear filter gives each.

    The filter works on one axis at a time, so all images can go through it as one long strip.
    """
    count, height, width, channels = images.shape
    if (height, width) == (size, size):
        return images
    rows = Image.fromarray(images.transpose(1, 0, 3, 2).reshape(-1, width))
    wide = np.asarray(rows.resize((size, rows.height), Image.Resampling.BILINEAR))
    columns = Image.fromarray(wide.reshape(height, -1))
    both = np.asarray(columns.resize((columns.width, size), Image.Resampling.BILINEAR))
    return np.ascontiguousarray(both.reshape(size, count, channels, size).transpose(1, 0, 3, 2))


def to_signed_unit(pixels: np.ndarray) -> np.ndarray:
    """Scale 8-bit pixels to float32 in [-1, 1]."""
    scaled = pixels.astype(np.float32)
    scaled -= 127.5
    scaled /= 127.5
    return scaled


class PixelImages:
    """Gives `(float32 NHWC in [-1, 1], int32 labels)`, a batch at a time."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, size: int) -> None:
        self.images, self.labels, self.size = images, labels.astype(np.int32), size
        # Resized once if the result fits the budget, otherwise batch by batch on the workers.
        self.in_memory = len(images) * size * size * images.shape[-1] <= _RESIZED_BYTES

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        return to_signed_unit(resize_images(self.images[index][None], self.size)[0]), self.labels[index]

    def take_batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.in_memory and ("_resized" in vars(self) or indices.max() >= _RESIZE_CHUNK):
            pixels = self._resized[indices]
        else:  # A look at the first few images does not wait for the whole set.
            pixels = resize_images(self.images[indices], self.size)
        return to_signed_unit(pixels), self.labels[indices]

    @cached_property
    def _resized(self) -> np.ndarray:
        if self.images.shape[1:3] == (self.size, self.size):
            return self.images
        resized = np.empty((len(self), self.size, self.size, self.images.shape[-1]), np.uint8)
        for start in range(0, len(self), _RESIZE_CHUNK):
            chunk = slice(start, start + _RESIZE_CHUNK)
            resized[chunk] = resize_images(self.images[chunk], self.size)
        return resized


class TransformedImages:
    """Gives each image to a subclass's own transforms as a PIL image, as torchvision's datasets do."""

    def __init__(self, images: Any, labels: np.ndarray, transforms: Sequence[Callable]) -> None:
        self.images, self.labels, self.transforms = images, labels.astype(np.int32), transforms

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, np.int32]:
        image = self.images[index]
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
        for transform in self.transforms:
            image = transform(image)
        return image, self.labels[index]
