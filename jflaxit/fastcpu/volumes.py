"""A 3-D convolution as a 2-D one, with the planes as the batch and a window's depth as further channels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jflaxit.fastcpu.layer import is_kernel_gradient
from jflaxit.fastcpu.windows import Axis, taps_along

# The input is copied once for each.
_MAX_TAPS = 7


def _depth(equation: core.JaxprEqn) -> Axis:
    """The first spatial axis, with the holes of a dilated input counted in."""
    params = equation.params
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    inputs, kernel, outputs = (
        atom.aval.shape[spec[2]] for atom, spec in zip(atoms, params["dimension_numbers"], strict=True)
    )
    stride, dilation = params["window_strides"][0], params["rhs_dilation"][0]
    if is_kernel_gradient(params):
        kernel, outputs, stride, dilation = outputs, kernel, dilation, stride
    inputs = (inputs - 1) * params["lhs_dilation"][0] + 1
    return Axis(inputs, outputs, kernel, stride, dilation, params["padding"][0][0])


def fits(equation: core.JaxprEqn) -> bool:
    return len(equation.params["window_strides"]) == 3 and _depth(equation).taps <= _MAX_TAPS


def _planes(x: jax.Array, depth: Axis, holes: int, groups: int) -> jax.Array:
    """From NDHWC to NHWC, in which a channel is a group, a tap and one of the group's own."""
    x = x.reshape(*x.shape[:-1], groups, -1)
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, holes - 1 if axis == 1 else 0) for axis in range(x.ndim)])
    return jnp.stack(taps_along(x, 1, depth), -2).reshape(len(x) * depth.outputs, *x.shape[2:4], -1)


def by_planes(equation: core.JaxprEqn, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    params, depth = equation.params, _depth(equation)
    (n, c, *space), (o, i, *window), (first, second, *places) = params["dimension_numbers"]
    options = {
        name: params[name][1:] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    }
    kept = ("feature_group_count", "batch_group_count", "precision", "preferred_element_type")
    options |= {name: params[name] for name in kept}
    holes, groups = params["lhs_dilation"][0], params["feature_group_count"] * params["batch_group_count"]
    if is_kernel_gradient(params):
        x, y = _planes(lhs.transpose(c, *space, n), depth, holes, groups), rhs.transpose(i, *window, o)
        layout = ("CHWN", "IHWO", "HWNC")
        w = lax.conv_general_dilated(x, y.reshape(-1, *y.shape[2:]), dimension_numbers=layout, **options)
        w = w.reshape(*w.shape[:2], depth.taps, -1, w.shape[-1])
        return w.transpose(np.argsort([*places[1:], places[0], first, second]))
    x, w = (
        _planes(lhs.transpose(n, *space, c), depth, holes, groups),
        rhs.transpose(*window[1:], window[0], i, o),
    )
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        x, w.reshape(*w.shape[:2], -1, w.shape[-1]), dimension_numbers=layout, **options
    )
    return y.reshape(-1, depth.outputs, *y.shape[1:]).transpose(np.argsort([first, *places, second]))
