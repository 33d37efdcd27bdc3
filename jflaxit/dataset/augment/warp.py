"""Rotation, zoom and shear. Neighbours in a chain share one resampling, which blurs less and is faster."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jflaxit.dataset.augment.base import Augmentation, Parts, cast_like
from jflaxit.dataset.augment.geometry import Fill, check_fill, move, pixel_of


@dataclasses.dataclass(frozen=True)
class _Warp(Augmentation):
    fill: Fill = dataclasses.field(default="edge", kw_only=True)
    draw_count = 1

    def matrices(self, draws: jax.Array) -> jax.Array:
        """(N, 2, 2): from an output pixel's (row, column), counted from the centre, to its source."""
        raise NotImplementedError

    def merged_with(self, following: Augmentation) -> Augmentation | None:
        if isinstance(following, _Warp) and following.fill == self.fill:
            return _Both(self, following, fill=self.fill)
        return None

    def apply(self, parts: Parts, draws: Any) -> Parts:
        matrices = self.matrices(draws)

        def warp(array: jax.Array, scale: int, is_mask: bool) -> jax.Array:
            return jax.vmap(functools.partial(_resample, fill=self.fill, is_mask=is_mask))(array, matrices)

        return move(parts, warp)


@dataclasses.dataclass(frozen=True)
class _Both(_Warp):
    first: _Warp
    second: _Warp

    def __post_init__(self) -> None:
        self._store(draw_count=self.first.draw_count + 1)

    def matrices(self, draws: jax.Array) -> jax.Array:
        return jnp.matmul(
            self.first.matrices(draws[:-1]), self.second.matrices(draws[-1:]), precision="highest"
        )


@dataclasses.dataclass(frozen=True)
class RandomRotation(_Warp):
    """Turn about the centre by up to `degrees` either way."""

    degrees: float

    def __post_init__(self) -> None:
        self._check_range("degrees", 0, 360)
        check_fill(self.fill)

    def matrices(self, draws: jax.Array) -> jax.Array:
        angle = jnp.radians(self.degrees * draws[0])
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        return jnp.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 2, 2)


@dataclasses.dataclass(frozen=True)
class RandomZoom(_Warp):
    """Magnify about the centre by a factor from 1 - `amount` to 1 + `amount`."""

    amount: float

    def __post_init__(self) -> None:
        self._check_range("amount", 0, 0.9)
        check_fill(self.fill)

    def matrices(self, draws: jax.Array) -> jax.Array:
        return jnp.eye(2) / (1 + self.amount * draws[0, :, None, None])


@dataclasses.dataclass(frozen=True)
class RandomShear(_Warp):
    """Lean upright lines by up to `degrees` either way."""

    degrees: float

    def __post_init__(self) -> None:
        self._check_range("degrees", 0, 80)
        check_fill(self.fill)

    def matrices(self, draws: jax.Array) -> jax.Array:
        slope = jnp.tan(jnp.radians(self.degrees * draws[0, :, None, None]))
        return jnp.eye(2) + slope * jnp.eye(2, k=-1)


def _resample(image: jax.Array, matrix: jax.Array, fill: Fill, is_mask: bool) -> jax.Array:
    """Read one (H, W, C) image at its warped positions, fetching all channels of a pixel at once."""
    height, width, channels = image.shape
    down = jnp.arange(height)[:, None] - (height - 1) / 2
    across = jnp.arange(width) - (width - 1) / 2
    rows = matrix[0, 0] * down + matrix[0, 1] * across + (height - 1) / 2
    columns = matrix[1, 0] * down + matrix[1, 1] * across + (width - 1) / 2

    def pixels(rows: jax.Array, columns: jax.Array) -> jax.Array:
        row, column = _inside(rows, height, fill), _inside(columns, width, fill)
        found = image.reshape(-1, channels).at[(row * width + column).astype(jnp.int32)].get(mode="clip")
        if isinstance(fill, str):
            return found
        outside = jnp.asarray(0 if is_mask else pixel_of(fill, image)).astype(image.dtype)
        return jnp.where(((row == rows) & (column == columns))[..., None], found, outside)

    if is_mask:
        return pixels(jnp.rint(rows), jnp.rint(columns))
    total = jnp.zeros(image.shape, jnp.float32)
    for below, right in itertools.product((0, 1), repeat=2):
        row, column = jnp.floor(rows) + below, jnp.floor(columns) + right
        weight = (1 - jnp.abs(rows - row)) * (1 - jnp.abs(columns - column))
        total += weight[..., None] * pixels(row, column)
    return cast_like(total, image)


def _inside(position: jax.Array, length: int, fill: Fill) -> jax.Array:
    if fill == "reflect" and length > 1:
        last = length - 1
        return last - jnp.abs(position % (2 * last) - last)
    return jnp.clip(position, 0, length - 1)
