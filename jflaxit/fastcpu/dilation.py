"""A dilated layer as a plain one, on the smaller images that every n-th row and column make up."""

import jax

from jflaxit.fastcpu.layer import Layer
from jflaxit.fastcpu.windows import Axis, pad


def _plain_axis(axis: Axis) -> Axis:
    step = axis.dilation
    inputs, outputs = -(-(axis.inputs + axis.low % step) // step), -(-axis.outputs // step)
    return Axis(inputs, outputs, axis.taps, axis.stride, 1, axis.low // step)


def undilated(layer: Layer) -> Layer:
    """For a layer without a stride, or without dilation."""
    rows, columns = map(_plain_axis, layer.plane)
    return layer._replace(
        batch=layer.batch * layer.rows.dilation * layer.columns.dilation, rows=rows, columns=columns
    )


def _margins(layer: Layer, is_input: bool) -> list[tuple[int, int]]:
    """What makes each side a multiple of its dilation, with the first window starting at one."""
    ends = [
        (axis.low % axis.dilation, axis.inputs) if is_input else (0, axis.outputs) for axis in layer.plane
    ]
    pairs = zip(ends, layer.plane, strict=True)
    return [(0, 0), *((low, -(low + size) % axis.dilation) for (low, size), axis in pairs), (0, 0)]


def apart(layer: Layer, is_input: bool, x: jax.Array) -> jax.Array:
    x, (down, across) = pad(x, _margins(layer, is_input)), (axis.dilation for axis in layer.plane)
    x = x.reshape(len(x), -1, down, x.shape[2] // across, across, x.shape[3]).transpose(0, 2, 4, 1, 3, 5)
    return x.reshape(-1, *x.shape[3:])


def together(layer: Layer, is_input: bool, x: jax.Array) -> jax.Array:
    """The transpose of `apart`."""
    down, across = (axis.dilation for axis in layer.plane)
    x = x.reshape(-1, down, across, *x.shape[1:]).transpose(0, 3, 1, 4, 2, 5)
    x = x.reshape(layer.batch, x.shape[1] * down, -1, x.shape[-1])
    return pad(x, [(-low, -high) for low, high in _margins(layer, is_input)])
