"""The products of a layer with one input channel in each group, as shifted multiply-adds."""

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.windows import pad, spread, taps, total, with_phases

# Each is an operation to compile.
_MAX_TERMS = 80


def _taps(layer: Layer, x: jax.Array) -> list[jax.Array]:
    x = jnp.repeat(x, layer.after // layer.before, axis=-1)
    return taps(x, layer._replace(before=layer.after).axes)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    weights = w.reshape(layer.taps, 1, 1, 1, layer.after)
    return total(tap * weights[index] for index, tap in enumerate(_taps(layer, x)))


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    if layer.phases == 1:
        x = forward(layer._replace(before=layer.after).mirrored(), y, jnp.flip(w, (0, 1)))
    else:
        y, w = with_phases(y), kernel_by_phase(layer, w)
        shape = (1, 1, 1, layer.rows.stride, 1, layer.columns.stride, layer.after, 1)
        axes = layer._replace(before=layer.after).axes
        x = spread(lambda shift: y * w[shift[1], :, shift[2]].reshape(shape), axes)
    return x.reshape(*x.shape[:3], layer.before, -1).sum(-1)


def _by_kernel_rows(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    rows = layer.rows
    row = rows._replace(inputs=(rows.outputs - 1) * rows.stride + 1, taps=1, low=0)
    columns = layer.columns._replace(
        inputs=layer.columns.inputs + layer.columns.low + layer.columns.high, low=0
    )
    x = pad(x, [(axis.low, axis.high) for axis in layer.axes])

    def one_row(start: jax.Array) -> jax.Array:
        part = lax.dynamic_slice_in_dim(x, start, row.inputs, 1)
        return kernel_gradient(layer._replace(rows=row, columns=columns), part, y)[0]

    return lax.map(one_row, jnp.arange(rows.taps) * rows.dilation)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    if layer.rows.taps > 1 and layer.taps > _MAX_TERMS // 5:
        return _by_kernel_rows(layer, x, y)
    # XLA writes out whatever it reduces. Adding slices first, in the loop that multiplies, leaves it less.
    most = max(_MAX_TERMS // layer.taps, 1)
    count, axis = max(
        (count, -axis) for axis in range(3) for count in range(1, most + 1) if y.shape[axis] % count == 0
    )
    length = y.shape[-axis] // count

    def piece(array: jax.Array, index: int) -> jax.Array:
        return lax.slice_in_dim(array, index * length, (index + 1) * length, axis=-axis)

    y = lax.optimization_barrier(y)
    pieces = [piece(y, index) for index in range(count)]
    sums = [total(piece(tap, index) * pieces[index] for index in range(count)) for tap in _taps(layer, x)]
    return jnp.stack(sums).sum((1, 2, 3)).reshape(layer.kernel_shape)
