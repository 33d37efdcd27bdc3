"""The products of a layer with as few input channels as a picture has."""

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.fastcpu.correlation import correlate
from jflaxit.fastcpu.layer import Layer, kernel_by_phase
from jflaxit.fastcpu.turns import kernel_gradient_in_turns
from jflaxit.fastcpu.windows import (
    VECTOR,
    join_phases,
    pad,
    stored_if_long,
    taps,
    taps_along,
    total,
    written_out,
)

_ELEMENTS_AT_ONCE, _BLOCK_POSITIONS = 1 << 21, 512


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiply-adds, since a matrix product this short would only wait for memory."""
    weights = w.reshape(layer.taps, layer.before, layer.after)
    windows = enumerate(taps(x, layer.axes))
    y = total(tap[..., c : c + 1] * weights[index, c] for index, tap in windows for c in range(layer.before))
    return stored_if_long(y, layer.taps * layer.before)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    """Each channel and position within a stride is added up as an image of its own, along whole rows."""
    (rows, columns), w = layer.plane, kernel_by_phase(layer, w)
    sent = written_out(jnp.einsum("ko,po->kp", w.reshape(-1, layer.after), y.reshape(-1, layer.after)))
    sent = sent.reshape(*w.shape[:-1], *y.shape[:-1])

    def shifted(down: int, across: int) -> jax.Array:
        widths = [(down, rows.shifts - 1 - down), (across, columns.shifts - 1 - across)]
        return pad(sent[down, :, across], [(0, 0)] * 4 + widths)

    x = written_out(total(shifted(*shift) for shift in np.ndindex(rows.shifts, columns.shifts)))
    return written_out(join_phases(x.transpose(3, 4, 0, 5, 1, 2), layer.axes))


def _by_blocks(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    """A product for each few images, which any core may take. Their patches are copied along the rows."""
    least = -(-_BLOCK_POSITIONS * layer.batch // layer.positions)
    images = next((n for n in range(least, layer.batch) if layer.batch % n == 0), layer.batch)
    x = x.reshape(-1, images, *x.shape[1:]).transpose(0, 4, 1, 2, 3)
    x = jnp.stack(taps_along(x, 4, layer.columns), 1)
    x = jnp.stack(taps_along(x, 4, layer.rows), 1).reshape(len(x), layer.taps * layer.before, -1)
    return written_out(x @ y.reshape(len(x), -1, layer.after)).sum(0).reshape(layer.kernel_shape)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    if layer.after == VECTOR:  # XLA's product runs at half speed where a result's row is a single vector.
        return correlate(*layer.plane, x.swapaxes(2, 3)[..., None], y[:, :, None]).swapaxes(1, 2)
    aim = _ELEMENTS_AT_ONCE * layer.batch // (layer.positions * layer.taps * layer.before)
    return kernel_gradient_in_turns(_by_blocks, layer, aim, x, y)
