"""A layer's products with fewer multiplications, by Toom-Cook (Winograd) filtering.

A tile of outputs and the kernel are taken as polynomials and evaluated at a few points, where the
convolution is one matrix product over the channels for each point. Along each axis a matrix takes inputs,
kernel or outputs to the points, and its transpose takes them back. Padding, strides and tiles all lie in
those matrices, so every step is a matrix product, and XLA shares the transforms between the three products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.fastcpu.layer import Layer
from jflaxit.fastcpu.windows import Axis

# With infinity, six points. Rounding errors grow quickly with more.
_POINTS = (0, 1, -1, 2, -0.5)


def fits(layer: Layer) -> bool:
    return not layer.is_dilated and all(axis.shifts < len(_POINTS) for axis in layer.plane)


class Tiling(NamedTuple):
    tiles: int
    length: int
    points: int


def tiling(axis: Axis) -> Tiling:
    longest = len(_POINTS) + 2 - axis.shifts if axis.shifts > 1 else 1
    tiles = -(-axis.outputs // longest)
    length = -(-axis.outputs // tiles)
    return Tiling(tiles, length, length + axis.shifts - 1)


def _evaluation(points: int, coefficients: int) -> np.ndarray:
    finite = np.vander(np.array(_POINTS[: points - 1], float), coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


class _Matrices(NamedTuple):
    inputs: np.ndarray  # point, tile, phase, input
    outputs: np.ndarray  # point, tile, 1, output
    kernel: np.ndarray  # point, phase, tap


@functools.cache
def _matrices(axis: Axis) -> _Matrices:
    tiles, length, points = tiling(axis)

    def picks(count: int, stride: int, low: int, size: int) -> np.ndarray:
        place, tile, phase = np.ogrid[:count, :tiles, :stride]
        return ((tile * length + place) * stride + phase - low)[..., None] == np.arange(size)

    interpolation = np.linalg.inv(_evaluation(points, points)).T
    taps = np.eye(axis.shifts * axis.stride, axis.taps).reshape(axis.shifts, axis.stride, -1)
    matrices = (
        np.tensordot(interpolation, picks(points, axis.stride, axis.low, axis.inputs), 1),
        np.tensordot(_evaluation(points, length), picks(length, 1, 0, axis.outputs), 1),
        np.tensordot(_evaluation(points, axis.shifts), taps, 1),
    )
    return _Matrices(*(matrix.round(12).astype(np.float32) for matrix in matrices))


def _flat(matrix: np.ndarray) -> np.ndarray:
    return matrix.reshape(-1, matrix.shape[-1])


def _each(matrix: np.ndarray, stack: jax.Array) -> jax.Array:
    return jnp.broadcast_to(matrix, (len(stack), *matrix.shape)) @ stack


# JAX may pass a constant as an argument, and XLA then merges two transforms only if they were given the very
# same array. Under `jit` each transform is traced once, so they are.
_once = functools.partial(jax.jit, static_argnums=(0, 1))


@_once
def _to_points(layer: Layer, side: str, x: jax.Array) -> jax.Array:
    """From NHWC to point, tile and image, phase and channel."""
    rows, columns = (getattr(_matrices(axis), side) for axis in layer.plane)
    batch, height, width, channels = x.shape
    x = _flat(rows) @ jax.lax.optimization_barrier(x).transpose(1, 2, 0, 3).reshape(height, -1)
    x = _each(_flat(columns), x.reshape(len(x), width, -1))
    x = x.reshape(*rows.shape[:3], *columns.shape[:3], batch, channels).transpose(0, 3, 1, 4, 6, 2, 5, 7)
    return x.reshape(len(rows) * len(columns), -1, rows.shape[2] * columns.shape[2] * channels)


@_once
def _from_points(layer: Layer, side: str, x: jax.Array) -> jax.Array:
    rows, columns = (getattr(_matrices(axis), side) for axis in layer.plane)
    points, tiles, phases, size = zip(rows.shape, columns.shape, strict=True)
    x = x.reshape(*points, *tiles, layer.batch, *phases, -1).transpose(0, 2, 5, 1, 3, 6, 4, 7)
    x = _each(_flat(columns).T, x.reshape(len(_flat(rows)), len(_flat(columns)), -1))
    x = _flat(rows).T @ x.reshape(len(x), -1)
    return x.reshape(*size, layer.batch, -1).transpose(2, 0, 1, 3)


def _kernel_matrix(layer: Layer) -> np.ndarray:
    rows, columns = (_matrices(axis).kernel for axis in layer.plane)
    return np.einsum("aph,bqw->abpqhw", rows, columns).reshape(-1, layer.taps)


@functools.partial(jax.jit, static_argnums=0)
def _kernel(layer: Layer, w: jax.Array) -> jax.Array:
    w = _kernel_matrix(layer) @ w.reshape(layer.taps, -1)
    return w.reshape(-1, layer.phases * layer.before, layer.after)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    return _from_points(layer, "outputs", _to_points(layer, "inputs", x) @ _kernel(layer, w))


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    x = jnp.einsum("pto,pio->pti", _to_points(layer, "outputs", y), _kernel(layer, w))
    return _from_points(layer, "inputs", x)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = _to_points(layer, "inputs", x), _to_points(layer, "outputs", y)
    w = jnp.einsum("pti,pto->pio", x, y).reshape(-1, layer.before * layer.after)
    return (_kernel_matrix(layer).T @ w).reshape(layer.kernel_shape)
