"""The products of a layer with one input channel in each group, as shifted multiply-adds."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.correlation import correlate, per_loop
from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.windows import (
    MAX_TAPS,
    collect,
    pad,
    stored_if_long,
    taps,
    total,
    written_out,
)

_FEW_SHIFTS = 9


def _for_each_output(layer: Layer, x: jax.Array) -> jax.Array:
    return jnp.repeat(x, layer.after // layer.before, axis=-1)


def _in_pieces(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    """A loop over equal pieces of a large kernel, so that only one is compiled."""
    across = per_loop(layer.columns.taps, MAX_TAPS)
    sizes = per_loop(layer.rows.taps, MAX_TAPS // across), across
    whole = [
        axis._replace(taps=axis.taps + -axis.taps % size)
        for axis, size in zip(layer.plane, sizes, strict=True)
    ]
    w = pad(w, [(0, axis.taps - size) for axis, size in zip(whole, w.shape, strict=False)] + [(0, 0)] * 2)
    x = written_out(pad(x, [(0, 0), *((axis.low, axis.high) for axis in whole), (0, 0)]))
    parts = [axis._replace(taps=size, low=0) for axis, size in zip(layer.plane, sizes, strict=True)]
    rows, columns = (axis._replace(inputs=axis.inputs + axis.high) for axis in parts)

    def add_piece(y: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
        corner = 0, first[0] * rows.dilation, first[1] * columns.dilation, 0
        seen = lax.dynamic_slice(x, corner, (len(x), rows.inputs, columns.inputs, layer.before))
        piece = lax.dynamic_slice(w, (*first, 0, 0), (*sizes, *w.shape[2:]))
        return y + forward(layer._replace(rows=rows, columns=columns), seen, written_out(piece)), None

    firsts = itertools.product(*(range(0, axis.taps, size) for axis, size in zip(whole, sizes, strict=True)))
    return lax.scan(add_piece, jnp.zeros(layer.output_shape, x.dtype), jnp.array([*firsts]))[0]


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    if layer.taps > MAX_TAPS:
        return _in_pieces(layer, x, w)
    weights = w.reshape(layer.taps, 1, 1, 1, layer.after)
    windows = taps(_for_each_output(layer, x), layer._replace(before=layer.after).axes)
    return stored_if_long(total(tap * weights[index] for index, tap in enumerate(windows)), layer.taps)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    if layer.phases == 1:
        x = forward(layer._replace(before=layer.after).mirrored(), y, jnp.flip(w, (0, 1)))
    else:
        w = kernel_by_phase(layer, w)
        shape = (1, 1, 1, layer.rows.stride, 1, layer.columns.stride, layer.after, 1)
        axes = layer._replace(before=layer.after).axes
        x = collect(lambda shift, y: y * w[shift[1], :, shift[2]].reshape(shape), axes, y, few=_FEW_SHIFTS)
    x = x.reshape(*x.shape[:3], layer.before, -1)
    return total(jnp.unstack(x, axis=-1)) if x.shape[-1] <= 4 else x.sum(-1)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    return correlate(*layer.plane, _for_each_output(layer, x), y).reshape(layer.kernel_shape)
