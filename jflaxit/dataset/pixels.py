"""Labelled images held as 8-bit pixels, which take a quarter of the memory of their batches."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from PIL import Image

Labelled = tuple[np.ndarray, np.ndarray]

_RESIZED_BYTES = 512 * 2**20
_RESIZE_CHUNK = 64
_FIXED_POINT_ONE = 2**22


def resize_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resize uint8 NHWC images to `size` square, with the bits that Pillow's bilinear filter gives each.

    The filter is linear and rounds after each axis, so it is two small matrix products for each image.
    """
    _, height, width, _ = images.shape
    if (height, width) == (size, size):
        return images
    across, down = _filter_weights(width, size), _filter_weights(height, size)
    wide = images.transpose(0, 3, 1, 2).astype(across.dtype, order="C") @ np.ascontiguousarray(across.T)
    wide += 0.5
    both = down @ np.floor(wide, out=wide)
    both += 0.5
    return both.transpose(0, 2, 3, 1).astype(np.uint8, order="C")


@lru_cache
def _filter_weights(length: int, size: int) -> np.ndarray:
    """Pillow's fixed-point weights, found by resizing an identity, in a type that keeps their sums exact."""
    identity = Image.fromarray(np.eye(length, dtype=np.int32) * _FIXED_POINT_ONE)
    weights = np.asarray(identity.resize((length, size), Image.Resampling.BILINEAR))
    return (weights / _FIXED_POINT_ONE).astype(np.float64 if (weights % 128).any() else np.float32)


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
