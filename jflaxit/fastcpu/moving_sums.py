"""Sums over windows that overlap much, such as a moving average's."""

import functools
import math

import jax
import jax.numpy as jnp

from jflaxit.fastcpu.windows import Axis, taps_along, total, written_out

_FEW_TAPS = 9


def _in_runs(x: jax.Array, at: int, axis: Axis) -> list[jax.Array]:
    """The terms of a long sum: sums of a few neighbours, which its windows share, and the taps left over."""
    run = math.isqrt(axis.taps)
    count, rest = divmod(axis.taps, run)
    (x,) = taps_along(x, at, Axis(axis.inputs, axis.low + axis.inputs + axis.high, low=axis.low))
    size, step = x.shape[at], axis.dilation
    runs = written_out(total(taps_along(x, at, Axis(size, size - (run - 1) * step, run, 1, step))))
    terms = taps_along(runs, at, Axis(runs.shape[at], axis.outputs, count, axis.stride, run * step))
    left_over = Axis(size, axis.outputs, rest, axis.stride, step, -count * run * step)
    return terms + (taps_along(x, at, left_over) if rest else [])


@functools.partial(jax.jit, static_argnums=0)
def moving_sum(axes: tuple[Axis, ...], x: jax.Array) -> jax.Array:
    """Along one axis at a time."""
    y = x.astype(jnp.float32)
    for at, axis in enumerate(axes):
        if axis != Axis(axis.inputs, axis.inputs):
            y = written_out(total((_in_runs if axis.taps > _FEW_TAPS else taps_along)(y, at, axis)))
    return y.astype(x.dtype)
