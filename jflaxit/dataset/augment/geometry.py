"""Flips, shifts, crops and resizing. A target image or mask moves with its input."""

import dataclasses
import functools
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp

from jflaxit.dataset.augment.base import Augmentation, Parts, cast_like, is_float, whole_numbers
from jflaxit.dataset.files.images import Size, height_and_width
from jflaxit.errors import ConfigError, DataError

Fill = str | float


def _is_whole(array: jax.Array) -> jax.Array:
    return (array == jnp.rint(abs(array))).all()


def _holds_ids(target: jax.Array, images: jax.Array) -> jax.Array:
    """Whole numbers are class ids, unless they are pixel values as the input's are."""
    are_levels = ((target >= 128) & (target < 255)).any()  # In a mask, 255 is "ignore".
    is_copy = target.shape == images.shape and (target == images).all()
    return _is_whole(target) & ~(_is_whole(images) & (are_levels | is_copy))


def move(parts: Parts, function: Callable[[jax.Array, int, bool], jax.Array]) -> Parts:
    """Call `function(array, scale, is_mask)` on the images and on each map, all as (N, H, W, C).

    `scale` is how many times larger than the input the array is, as in super-resolution.
    A mask holds class ids, which must never be blended.
    """
    _, height, width, _ = parts.images.shape

    def move_map(array: jax.Array) -> jax.Array:
        scale = array.shape[1] // height
        if array.ndim > 4 or array.shape[1:3] != (height * scale, width * scale):
            raise DataError(
                f"The batch holds an array of shape {array.shape} beside images of {height}x{width}, and it "
                "cannot be moved with them. A target must have their size or a whole multiple of it."
            )
        move_as = functools.partial(function, array.reshape(*array.shape[:3], -1), scale)
        if is_float(array):
            holds_ids = _holds_ids(array, parts.images)
            moved = jax.lax.cond(holds_ids, lambda: move_as(True), lambda: move_as(False))
        else:
            moved = move_as(True)
        return moved.reshape(*moved.shape[:3], *array.shape[3:])

    return Parts(function(parts.images, 1, False), [move_map(array) for array in parts.maps], parts.labels)


def check_fill(fill: Fill) -> None:
    if fill not in ("edge", "reflect") and not isinstance(fill, Real):
        raise ConfigError(f'fill must be "edge", "reflect" or a pixel value, but is {fill!r}.')


def pixel_of(fill: float, images: jax.Array) -> float:
    if images.dtype.kind == "u" and not 0 <= fill <= jnp.iinfo(images.dtype).max:
        raise ConfigError(f"fill={fill} is no pixel value of {images.dtype} images. There, black is 0.")
    return fill


def _windows(array: jax.Array, corners: jax.Array, height: int, width: int) -> jax.Array:
    """From each image, the window whose top left corner is its row of `corners`."""

    def window(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), (height, width, image.shape[2]))

    return jax.vmap(window)(array, corners)


@dataclasses.dataclass(frozen=True)
class RandomFlip(Augmentation):
    """Mirror half of the images: left to right, top to bottom, or each independently."""

    direction: str = "horizontal"
    draw_count = 2

    def __post_init__(self) -> None:
        if self.direction not in ("horizontal", "vertical", "both"):
            raise ConfigError(
                f'direction must be "horizontal", "vertical" or "both", not {self.direction!r}.'
            )

    def apply(self, parts: Parts, draws: Any) -> Parts:
        axes = {"horizontal": [2], "vertical": [1], "both": [1, 2]}[self.direction]

        def flip(array: jax.Array, scale: int, is_mask: bool) -> jax.Array:
            for axis in axes:
                array = jnp.where(draws[axis - 1, :, None, None, None] < 0, jnp.flip(array, axis), array)
            return array

        return move(parts, flip)


@dataclasses.dataclass(frozen=True)
class RandomShift(Augmentation):
    """Move by up to `pixels` whole pixels along each axis: the usual pad and crop."""

    pixels: int
    fill: Fill = "edge"
    draw_count = 2

    def __post_init__(self) -> None:
        if not isinstance(self.pixels, Integral) or self.pixels < 0:
            raise ConfigError(f"RandomShift takes a whole number of pixels, 0 or more, not {self.pixels!r}.")
        check_fill(self.fill)

    def apply(self, parts: Parts, draws: Any) -> Parts:
        if self.pixels >= min(parts.images.shape[1:3]):
            raise ConfigError(f"{self} would move images of shape {parts.images.shape[1:]} out of view.")
        corners = whole_numbers(draws.T, 2 * self.pixels)

        def shift(array: jax.Array, scale: int, is_mask: bool) -> jax.Array:
            margins = [(0, 0), *[(self.pixels * scale,) * 2] * 2, (0, 0)]
            if isinstance(self.fill, str):
                padded = jnp.pad(array, margins, mode=self.fill)
            else:
                padded = jnp.pad(array, margins, constant_values=0 if is_mask else pixel_of(self.fill, array))
            return _windows(padded, corners * scale, *array.shape[1:3])

        return move(parts, shift)


@dataclasses.dataclass(frozen=True)
class _Sized(Augmentation):
    size: Size
    training_only = False

    def __post_init__(self) -> None:
        self._store(size=height_and_width(self.size))


class Resize(_Sized):
    """Resize to a side or to (height, width), bilinearly and with antialiasing."""

    def apply(self, parts: Parts, draws: Any) -> Parts:
        height, width = height_and_width(self.size)

        def resize(array: jax.Array, scale: int, is_mask: bool) -> jax.Array:
            shape = (len(array), height * scale, width * scale, array.shape[3])
            if is_mask:
                return jax.image.resize(array, shape, "nearest")
            return cast_like(jax.image.resize(array.astype(jnp.float32), shape, "linear"), array)

        return move(parts, resize)


class RandomCrop(_Sized):
    """Cut a window of `size` at a random place. Evaluation takes the centre."""

    draw_count = 2

    def apply(self, parts: Parts, draws: Any) -> Parts:
        height, width = height_and_width(self.size)
        count, full_height, full_width, _ = parts.images.shape
        if height > full_height or width > full_width:
            raise ConfigError(f"{self} is larger than the images, which are {full_height}x{full_width}.")
        room = jnp.array([full_height - height, full_width - width])
        corners = jnp.broadcast_to(room // 2, (count, 2)) if draws is None else whole_numbers(draws.T, room)
        return move(parts, lambda x, scale, _: _windows(x, corners * scale, height * scale, width * scale))


class CenterCrop(RandomCrop):
    """Cut a window of `size` from the centre."""

    def apply(self, parts: Parts, draws: Any) -> Parts:
        return super().apply(parts, None)
