"""Batches of arrays as pixels, grids and image files."""

import io
from typing import Any

import numpy as np
from PIL import Image

from jflaxit.errors import ConfigError

ValueRange = tuple[float, float]

_NOT_FINITE = np.array([255, 0, 255], np.uint8)
_MAX_CHANNELS = 16


def to_pixels(images: Any, value_range: ValueRange | None = None) -> np.ndarray:
    """Images of shape (N, H, W, C) or (N, H, W) as uint8, grey or RGB.

    Without `value_range` the narrowest of [0, 1], [-1, 1] and the values' own range is used, and uint8 is
    left as it is. NaN and infinity are magenta. Channels that are not 1 or 3 stand side by side.
    """
    array = np.asarray(images)
    if array.ndim not in (3, 4) or not array.size:
        raise ConfigError(f"Images need the shape (N, H, W, C) or (N, H, W), but these have {array.shape}.")
    if array.ndim == 3 and array.shape[2] in (1, 3) and min(array.shape[:2]) > 4:
        raise ConfigError(f"An array of shape {array.shape} looks like a single image. Pass image[None].")
    if array.ndim == 3:
        array = array[..., None]
    if array.shape[1] in (1, 3) and min(array.shape[2:]) > 4:
        raise ConfigError(
            f"Images of shape {array.shape} look channels-first. Pass images.transpose(0, 2, 3, 1)."
        )
    if array.shape[-1] not in (1, 3):
        array = np.concatenate(list(np.moveaxis(array[..., :_MAX_CHANNELS], -1, 0)), axis=2)[..., None]
    if array.dtype == np.uint8 and value_range is None:
        return array
    array = array.astype(np.float32, copy=False)
    finite = np.isfinite(array)
    clean = bool(finite.all())
    low, high = value_range or _display_range(array if clean else array[finite])
    if not low < high:
        raise ConfigError(f"value_range must be (low, high) with low below high, but is {value_range}.")
    # Halved, so that the width of even the widest range fits float32.
    fraction = (np.clip(array, low, high) / 2 - low / 2) / (high / 2 - low / 2)
    pixels = ((fraction if clean else np.where(finite, fraction, 0)) * 255 + 0.5).astype(np.uint8)
    return pixels if clean else np.where(finite.all(-1, keepdims=True), pixels, _NOT_FINITE)


def _display_range(values: np.ndarray) -> ValueRange:
    low, high = float(values.min(initial=0)), float(values.max(initial=1))
    # The slack keeps one scale for a linear output that slightly overshoots its target.
    if high > 1.25 or low < -1.25:
        return low, high
    return (0.0, 1.0) if low > -0.25 else (-1.0, 1.0)


def tile(pixels: np.ndarray, columns: int, gap: int) -> Image.Image:
    """uint8 images in rows of `columns`, `gap` grey pixels apart."""
    count, height, width, channels = pixels.shape
    rows = -(-count // columns)
    cells = np.full((rows * columns, height + gap, width + gap, channels), 128, np.uint8)
    cells[:count, :height, :width] = pixels
    sheet = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    sheet = sheet.reshape(rows * (height + gap), columns * (width + gap), channels)
    sheet = sheet[: len(sheet) - gap, : sheet.shape[1] - gap]
    return Image.fromarray(sheet[..., 0] if channels == 1 else sheet)


def grid(images: Any, grid_size: tuple[int, int], value_range: ValueRange | None) -> Image.Image:
    """The first images of a batch in a grid of at most `grid_size` (rows, columns)."""
    if np.shape(grid_size) != (2,) or min(grid_size) < 1:
        raise ConfigError(f"grid_size must be (rows, columns), both at least 1, but is {grid_size}.")
    rows, columns = grid_size
    pixels = to_pixels(np.asarray(images)[: rows * columns], value_range)
    return tile(pixels, min(columns, len(pixels)), gap=2)


def png(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)  # Several times faster than the default, a tenth larger.
    return buffer.getvalue()
