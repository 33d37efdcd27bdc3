"""The products of a layer with one input channel in each group, as shifted multiply-adds."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflaxit.fastcpu.correlation import correlate, per_loop
from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.windows import (
    MAX_TAPS,
    Axis,
    join_phases,
    pad,
    spread,
    stored_if_long,
    taps,
    total,
    with_phases,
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


def _by_phases(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    (rows, columns), shifts = layer.plane, [*np.ndindex(layer.rows.shifts, layer.columns.shifts)]
    shape = (1, 1, 1, rows.stride, 1, columns.stride, layer.after, 1)

    def sent(y: jax.Array, down: int, across: int) -> jax.Array:
        return with_phases(y) * w[down, :, across].reshape(shape)

    if len(shifts) <= _FEW_SHIFTS:
        return spread(lambda shift: sent(y, *shift[1:3]), layer.axes)
    # XLA would store each of so many terms, so here each input looks at the outputs that it has reached.
    back = [Axis(a.outputs, a.outputs + a.shifts - 1, a.shifts, low=a.shifts - 1) for a in layer.axes]
    x = total(sent(tap, *shift) for tap, shift in zip(taps(y, back)[::-1], shifts, strict=True))
    return join_phases(written_out(x), layer.axes)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    if layer.phases == 1:
        x = forward(layer._replace(before=layer.after).mirrored(), y, jnp.flip(w, (0, 1)))
    else:
        x = _by_phases(layer._replace(before=layer.after), y, kernel_by_phase(layer, w))
    x = x.reshape(*x.shape[:3], layer.before, -1)
    return total(jnp.unstack(x, axis=-1)) if x.shape[-1] <= 4 else x.sum(-1)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    return correlate(*layer.plane, _for_each_output(layer, x), y).reshape(layer.kernel_shape)
