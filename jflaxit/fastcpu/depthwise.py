"""The products of a layer with one input channel in each group, as shifted multiply-adds."""

import jax
import jax.numpy as jnp

from jflaxit.fastcpu.correlation import correlate
from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.windows import spread, stored_if_long, taps, total, with_phases


def _for_each_output(layer: Layer, x: jax.Array) -> jax.Array:
    return jnp.repeat(x, layer.after // layer.before, axis=-1)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    weights = w.reshape(layer.taps, 1, 1, 1, layer.after)
    windows = taps(_for_each_output(layer, x), layer._replace(before=layer.after).axes)
    return stored_if_long(total(tap * weights[index] for index, tap in enumerate(windows)), layer.taps)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    if layer.phases == 1:
        x = forward(layer._replace(before=layer.after).mirrored(), y, jnp.flip(w, (0, 1)))
    else:
        y, w = with_phases(y), kernel_by_phase(layer, w)
        shape = (1, 1, 1, layer.rows.stride, 1, layer.columns.stride, layer.after, 1)
        axes = layer._replace(before=layer.after).axes
        x = spread(lambda shift: y * w[shift[1], :, shift[2]].reshape(shape), axes)
    return x.reshape(*x.shape[:3], layer.before, -1).sum(-1)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    return correlate(*layer.plane, _for_each_output(layer, x), y).reshape(layer.kernel_shape)
