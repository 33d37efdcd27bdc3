"""A layer's products as one matrix product with its windows written out side by side."""

import jax
import jax.numpy as jnp

from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.windows import pad, spread, taps


def is_whole_image(layer: Layer) -> bool:
    return layer.positions == layer.batch and not layer.is_dilated


def _patches(layer: Layer, x: jax.Array) -> jax.Array:
    """By position, tap, group and channel."""
    if is_whole_image(layer):
        x = pad(x, [(axis.low, axis.high) for axis in layer.axes])
    else:
        x = jnp.concatenate(taps(x, layer.axes), axis=-1)
    return x.reshape(layer.positions, layer.taps, layer.groups, -1)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    if layer.groups == 1:
        y = _patches(layer, x).reshape(layer.positions, -1) @ w.reshape(-1, layer.after)
    else:
        w = w.reshape(layer.taps, w.shape[2], layer.groups, -1)
        y = jnp.einsum("ptgi,tigo->pgo", _patches(layer, x), w)
    return y.reshape(layer.output_shape)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    y = y.reshape(layer.positions, layer.groups, -1)

    def sent_by(w: jax.Array) -> jax.Array:
        if layer.groups == 1:
            return y[:, 0] @ w.reshape(-1, layer.after).T
        return jnp.einsum("pgo,tigo->ptgi", y, w.reshape(-1, w.shape[-2], *y.shape[1:]))

    if is_whole_image(layer):
        x = sent_by(w).reshape(layer.batch, *w.shape[:2], layer.before)
        return pad(x, [(-axis.low, -axis.high) for axis in layer.axes])
    w = kernel_by_phase(layer, w)
    sent = sent_by(w).reshape(*layer.output_shape[:3], *w.shape[:4], layer.before)
    return spread(
        lambda shift: sent[:, :, :, shift[1], :, shift[2]].swapaxes(2, 3)[:, None, ..., None], layer.axes
    )


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = _patches(layer, x), y.reshape(layer.positions, layer.groups, -1)
    if layer.groups > 1:
        return jnp.einsum("pgo,ptgi->tigo", y, x).reshape(layer.kernel_shape)
    x, y = x.reshape(layer.positions, -1), y[:, 0]
    # The left operand is copied to be transposed, so it is the smaller one.
    return (x.T @ y if x.size <= y.size else (y.T @ x).T).reshape(layer.kernel_shape)
