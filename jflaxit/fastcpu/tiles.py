"""Toom-Cook (Winograd) transforms: tiles of an image or a kernel, as polynomials evaluated at a few points.

Each transform of an image is a weighted sum of slices along one axis, which XLA runs as one vector loop.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.stacks import exact_product
from jflaxit.fastcpu.windows import VECTOR, Axis, pad, total, written_out

# The last point in use is infinity. Rounding errors grow quickly with more, and multiply over two axes.
_POINTS = (0, 1, -1, 2, -0.5, -2, 0.5)
_USUAL_POINTS, _MOST_POINTS = 6, 8


class Tiling(NamedTuple):
    """One axis of a layer's inputs or outputs, cut into `tiles`. Each phase of a stride is tiled apart."""

    tiles: int
    #: From one tile to the next. A tile of inputs is wider, since it overlaps the next.
    length: int
    points: int
    is_input: bool
    size: int
    phases: int = 1
    low: int = 0

    @property
    def matrix(self) -> np.ndarray:
        """By point and place in the tile."""
        if self.is_input:
            return np.linalg.inv(_evaluation(self.points, self.points)).T.round(12).astype(np.float32)
        return _evaluation(self.points, self.length).astype(np.float32)

    @property
    def overlap(self) -> int:
        """Into how many later tiles one reaches."""
        return (self.points - 1) // self.length if self.is_input else 0

    @property
    def padding(self) -> tuple[int, int]:
        places = (self.tiles - 1) * self.length + self.matrix.shape[1]
        return self.low, places * self.phases - self.size - self.low


def most_points(layer: Layer, axis: Axis) -> int:
    """All of them along a sequence, and for five taps, which would otherwise gain nothing."""
    is_line = min(each.shifts for each in layer.plane) == 1
    return _MOST_POINTS if is_line or axis.shifts == 5 else _USUAL_POINTS


def tilings(layer: Layer, is_input: bool) -> list[Tiling]:
    def along(axis: Axis) -> Tiling:
        longest = most_points(layer, axis) + 1 - axis.shifts if axis.shifts > 1 else 1
        tiles = -(-axis.outputs // longest)
        length = -(-axis.outputs // tiles)
        extent = (axis.inputs, axis.stride, axis.low) if is_input else (axis.outputs, 1, 0)
        return Tiling(tiles, length, length + axis.shifts - 1, is_input, *extent)

    return [along(axis) for axis in layer.plane]


def _evaluation(points: int, coefficients: int) -> np.ndarray:
    finite = np.vander(np.array(_POINTS[: points - 1], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def _kernel_matrix(layer: Layer) -> np.ndarray:
    """By point and by shift of a window."""
    pairs = zip(tilings(layer, True), layer.plane, strict=True)
    return np.kron(*(_evaluation(tiling.points, axis.shifts) for tiling, axis in pairs)).astype(np.float32)


def _mix(weights: Iterable[np.ndarray], terms: Sequence[jax.Array], axis: int) -> jax.Array:
    """Sums of the terms, by a vector of weights for each, along a new axis."""
    shape = [-1 if each == axis else 1 for each in range(terms[0].ndim + 1)]
    pairs = zip(weights, terms, strict=True)
    return total(vector.reshape(shape) * jnp.expand_dims(term, axis) for vector, term in pairs)


def _places(x: jax.Array, axis: int, tiling: Tiling, count: int) -> list[jax.Array]:
    """For each of the first places in a tile, its values in all tiles."""
    span = (tiling.tiles - 1) * tiling.length + 1
    return [lax.slice_in_dim(x, at, at + span, tiling.length, axis) for at in range(count)]


def _joined(points: Sequence[jax.Array], axis: int, tiling: Tiling, width: int = 1) -> jax.Array:
    """The transpose of mixing the `_places`: overlapping tiles are added up. A place has `width` values."""
    blocks = tiling.overlap + 1
    matrix = np.pad(tiling.matrix, [(0, 0), (0, blocks * tiling.length - tiling.matrix.shape[1])])

    def along(widths: tuple[int, int], x: jax.Array) -> jax.Array:
        return pad(x, [widths if each == axis else (0, 0) for each in range(x.ndim)])

    if tiling.overlap and tiling.points > _USUAL_POINTS:
        # With so many shifted terms one loop would not be vectorized.
        parts = jnp.split(written_out(_mix(matrix, points, axis + 1)), blocks, axis + 1)
        x = total(along((by, tiling.overlap - by), part) for by, part in enumerate(parts))
    else:
        weights, terms = [], []
        for by, block in enumerate(np.split(matrix, blocks, axis=1)):
            for vector, point in zip(block, points, strict=True):
                if vector.any():
                    weights.append(vector)
                    terms.append(along((by, tiling.overlap - by), point))
        x = _mix(weights, terms, axis + 1)
    x = (written_out(x) if len(points) > 1 else x).reshape(*x.shape[:axis], -1, *x.shape[axis + 3 :])
    return along((-tiling.low * width, (tiling.low + tiling.size) * width - x.shape[axis]), x)


# JAX may pass a constant as an argument, and XLA then merges two transforms only if they were given the very
# same array. Under `jit` each transform is traced once, so they are.
_once = functools.partial(jax.jit, static_argnums=(0, 1))


@_once
def to_points(layer: Layer, is_input: bool, x: jax.Array) -> jax.Array:
    """From NHWC to three axes: point; image and tile; phase and channel."""
    rows, columns = tilings(layer, is_input)
    lanes, weights = columns.phases * x.shape[-1], columns.matrix.T
    # LLVM unrolls a loop over one vector that has few terms, and then vectorizes it badly.
    idle = max(_USUAL_POINTS - len(weights), 0) if lanes == VECTOR else 0
    low, high = columns.padding
    x = written_out(pad(x, [(0, 0), rows.padding, (low, high + idle * columns.phases), (0, 0)]))
    # Each barrier fixes the shape of a loop: along whole rows, and then along a stride's channels.
    x = written_out(x.reshape(len(x), -1, rows.phases, x.shape[2] * x.shape[3]))
    # With the points of a tile side by side, its rows are read from memory only once.
    x = _mix(rows.matrix.T, _places(x, 1, rows, rows.matrix.shape[1]), 2)
    by_strides = (*x.shape[:4], -1, lanes)
    x = written_out(written_out(x).reshape(by_strides)) if rows.points > 1 else x.reshape(by_strides)
    x = jnp.moveaxis(x, 2, 0)
    places = [place.swapaxes(3, 4) for place in _places(x, 4, columns, len(weights) + idle)]
    x = written_out(_mix(np.pad(weights, [(0, idle), (0, 0)]), places, 1))
    return x.reshape(rows.points * columns.points, layer.batch * rows.tiles * columns.tiles, -1)


@_once
def from_points(layer: Layer, is_input: bool, x: jax.Array) -> jax.Array:
    """The transpose of `to_points`."""
    rows, columns = tilings(layer, is_input)
    tiles = (layer.batch, rows.tiles, columns.tiles)
    channels = x.shape[-1] // (rows.phases * columns.phases)
    x = x.reshape(rows.points, columns.points, *tiles, rows.phases, -1)
    x = _joined([x[:, point].swapaxes(3, 4) for point in range(columns.points)], 4, columns, channels)
    return _joined([x[point] for point in range(rows.points)], 1, rows).reshape(
        layer.batch, rows.size, columns.size, channels
    )


@functools.partial(jax.jit, static_argnums=0)
def kernel_to_points(layer: Layer, w: jax.Array) -> jax.Array:
    """From HWIO to three axes: point; phase and input channel; output channel."""
    matrix = _kernel_matrix(layer)
    w = kernel_by_phase(layer, w).swapaxes(1, 2).reshape(matrix.shape[1], -1)
    return exact_product("ps,sk->pk", matrix, w).reshape(len(matrix), -1, layer.after)


def kernel_from_points(layer: Layer, w: jax.Array, is_transposed: bool) -> jax.Array:
    """The transpose of `kernel_to_points`. With `is_transposed`, the last two axes of `w` are exchanged."""
    (rows, columns), matrix = layer.plane, _kernel_matrix(layer)
    w = exact_product("sp,pk->sk", matrix.T, w.reshape(len(matrix), -1)).reshape(-1, *w.shape[1:])
    w = w.swapaxes(1, 2) if is_transposed else w
    w = w.reshape(rows.shifts, columns.shifts, rows.stride, columns.stride, -1).swapaxes(1, 2)
    return w.reshape(rows.shifts * rows.stride, -1, layer.before, layer.after)[: rows.taps, : columns.taps]
