"""A layer's products as convolutions in the one layout that XLA runs at full speed, also inside a loop."""

import math
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jflaxit.fastcpu.layer import Layer, mirror
from jflaxit.fastcpu.recasting import Folded, Widened
from jflaxit.fastcpu.turns import kernel_gradient_in_turns
from jflaxit.fastcpu.windows import VECTOR, Axis, join_phases, pad, written_out

# XLA's fast routine wants more channels than one vector holds.
CHANNELS = 32
_LARGE_OUTPUT, _OUTPUTS_AT_ONCE = 1 << 20, 1 << 18


def is_fast_in_a_loop(equation: core.JaxprEqn) -> bool:
    """Whether a convolution is like those made here. Inside a loop XLA runs others 10 to 40 times slower."""
    operands: list[Any] = equation.invars
    (x, w), params = (atom.aval for atom in operands), equation.params
    space = range(1, x.ndim - 1)
    images, kernel = (0, x.ndim - 1, *space), (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    return (
        tuple(params["dimension_numbers"]) == (images, kernel, images)
        and x.dtype == "float32"
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and math.prod(w.shape[:-2]) <= math.prod(x.shape[1:-1])
    )


def _convolve(layer: Layer, x: jax.Array, w: jax.Array, holes: tuple[int, int] = (1, 1)) -> jax.Array:
    padding = [(axis.low, axis.high) for axis in layer.plane]
    # Given a negative padding, XLA can read outside the array. Given a kernel larger than the image, it
    # exchanges the two and takes a loop that is twenty times slower.
    if min(map(min, padding)) < 0 or w.shape[0] * w.shape[1] > x.shape[1] * x.shape[2]:
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *((0, 0, hole - 1) for hole in holes), (0, 0, 0)])
        x, padding, holes = written_out(pad(x, [(0, 0), *padding, (0, 0)])), [(0, 0), (0, 0)], (1, 1)
    window: dict[str, Any] = {
        "window_strides": [axis.stride for axis in layer.plane],
        "padding": padding,
        "lhs_dilation": holes,
        "rhs_dilation": [axis.dilation for axis in layer.plane],
    }
    if layer.rows == Axis(1, 1) and layer.columns.taps > layer.columns.outputs:
        # The routine for sequences is faster with a long kernel, such as a kernel gradient's.
        window = {name: both[1:] for name, both in window.items()}
        y = lax.conv_general_dilated(x[:, 0], w[0], **window, dimension_numbers=("NWC", "WIO", "NWC"))
        return y[:, None]
    return lax.conv_general_dilated(x, w, **window, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    """A layer with few output channels computes neighbouring columns as further channels."""
    axis = layer.columns
    most = min(max(CHANNELS // layer.after, 1), axis.outputs)
    count = max(n for n in range(1, most + 1) if axis.outputs % n == 0)
    count = count if count * layer.after > VECTOR else most  # Worth a few columns too many.
    if count == 1 or axis.dilation > 1:
        return _convolve(layer, x, w)
    wide = Widened(layer, (1, count))
    return wide.outputs(_convolve(wide.layer, x, wide.kernel(w)))


def _by_phases(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    """One dense convolution computes every position within a stride, each as further channels."""
    folded, (rows, columns) = Folded(layer), layer.plane
    x = input_gradient(folded.layer, y.reshape(folded.layer.output_shape), folded.kernel(w))
    x = x.reshape(len(x), rows.folded().inputs, -1, rows.stride, columns.stride, layer.before)
    return join_phases(x.swapaxes(2, 3), layer.axes)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    if layer.phases == 1:
        return forward(layer.mirrored(), y, mirror(w, 1))
    # Only a small kernel would grow by more, to fill its last stride, than zeros between the outputs cost.
    if layer.has_even_phases or (layer.taps > 9 and not layer.is_dilated):
        return _by_phases(layer, y, w)
    rows, columns = (
        axis._replace(outputs=(axis.outputs - 1) * axis.stride + 1, stride=1) for axis in layer.plane
    )
    with_holes = layer._replace(rows=rows, columns=columns).mirrored()
    return _convolve(with_holes, y, mirror(w, 1), (layer.rows.stride, layer.columns.stride))


def _exchanged(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    """A convolution of the input with the output's gradient, in which the batch acts as the channels."""
    rows, columns = (Axis(a.inputs, a.taps, a.outputs, a.dilation, a.stride, a.low) for a in layer.plane)
    exchanged = Layer(layer.before, rows, columns, layer.batch, layer.after, 1)
    # A transposition that also computes its input is not vectorized.
    x, y = written_out(x), written_out(y)
    return _convolve(exchanged, x.transpose(3, 1, 2, 0), y.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    """XLA reads all of `y` again for each few taps, so a large one goes in turns that stay in the cache."""
    if y.size <= _LARGE_OUTPUT or layer.rows.taps == 1:
        return _exchanged(layer, x, y)
    return kernel_gradient_in_turns(_exchanged, layer, _OUTPUTS_AT_ONCE * layer.batch // y.size, x, y)
