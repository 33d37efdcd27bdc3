"""A layer's products as one matrix product with its windows written out side by side."""

import jax
import jax.numpy as jnp

from jflaxit.fastcpu.dense import summed_over_rows, times_transposed
from jflaxit.fastcpu.layer import Layer
from jflaxit.fastcpu.windows import pad, spread, taps, taps_along

_FEW_CHANNELS = 8


def is_whole_image(layer: Layer) -> bool:
    return layer.positions == layer.batch and not layer.is_dilated


def is_tiled(layer: Layer) -> bool:
    """Whether the windows lie side by side."""
    return not layer.is_dilated and all(axis.taps == axis.stride for axis in layer.plane)


def _patches(layer: Layer, x: jax.Array) -> jax.Array:
    rows, columns = layer.plane
    if is_whole_image(layer) or is_tiled(layer):
        x = pad(x, [(axis.low, axis.high) for axis in layer.axes])
        x = x.reshape(layer.batch, rows.outputs, rows.taps, columns.outputs, -1).swapaxes(2, 3)
    elif layer.before < _FEW_CHANNELS and layer.taps > 1:
        # So few channels would not fill a vector, so the copying runs along the image's rows.
        x = jnp.stack(taps_along(x.transpose(3, 0, 1, 2), 3, columns))
        return jnp.stack(taps_along(x, 3, rows)).reshape(-1, layer.positions).T
    else:
        # XLA joins up to eight slices in one loop, unless that is along the last axis.
        windows = taps(x, layer.axes)
        x = jnp.stack(
            [jnp.stack(windows[i : i + columns.taps], 3) for i in range(0, layer.taps, columns.taps)], 3
        )
    return x.reshape(layer.positions, -1)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    return (_patches(layer, x) @ w.reshape(-1, layer.after)).reshape(layer.output_shape)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    sent = times_transposed(y.reshape(-1, layer.after), w.reshape(-1, layer.after))
    if is_whole_image(layer):
        return pad(sent.reshape(layer.batch, *w.shape[:-1]), [(-axis.low, -axis.high) for axis in layer.axes])
    sent = sent.reshape(*y.shape[:-1], *w.shape[:-1])

    def term(shift: tuple[int, ...]) -> jax.Array:
        # The taps of one stride. The last stride may reach beyond the kernel.
        pairs = zip(shift[1:3], layer.plane, strict=True)
        widths = [(-by * axis.stride, (by + 1) * axis.stride - axis.taps) for by, axis in pairs]
        return pad(sent, [(0, 0)] * 3 + [*widths, (0, 0)]).swapaxes(2, 3)[:, None, ..., None]

    return spread(term, layer.axes)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = _patches(layer, x), y.reshape(layer.positions, -1)
    w = summed_over_rows(x, y) if layer.before >= _FEW_CHANNELS or is_tiled(layer) else x.T @ y
    return w.reshape(layer.kernel_shape)
