"""A kernel's gradient as multiply-adds, for layers with too few channels for a matrix product."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import lax

from jflaxit.fastcpu.windows import TERMS, Axis, pad, total, written_out


def per_loop(count: int, most: int) -> int:
    """How many of `count` positions one loop adds up, so that the last such group is as full as can be."""
    most = min(count, most)
    return min(range(-(-most // 2), most + 1), key=lambda size: (-count % size, -size))


def correlate(rows: Axis, columns: Axis, x: jax.Array, y: jax.Array) -> jax.Array:
    """For each tap, the sum over all images and outputs of what the tap reads in `x`, times `y`.

    Their axes are images, rows, any others, columns and a vector's lanes. The others and the lanes are
    broadcast, and stay in the result, whose rows and columns are the taps.
    """
    # XLA writes out whatever it reduces. Adding positions first, in the loop that multiplies, leaves it less.
    across = per_loop(columns.outputs, TERMS)
    down = per_loop(rows.outputs, TERMS // across)
    more_rows, more_columns = -rows.outputs % down, -columns.outputs % across
    rows = rows._replace(outputs=rows.outputs + more_rows)
    columns = columns._replace(outputs=columns.outputs + more_columns)
    others = [(0, 0)] * (x.ndim - 4)
    x = written_out(pad(x, [(0, 0), (rows.low, rows.high), *others, (columns.low, columns.high), (0, 0)]))
    y = written_out(pad(y, [(0, 0), (0, more_rows), *others, (0, more_columns), (0, 0)]))
    height = rows.outputs // down

    def part(array: jax.Array, row: Any, column: Any, step: int, window: Axis) -> jax.Array:
        starts = [0, row, *[0] * len(others), column, 0]
        sizes = len(array), (height - 1) * step + 1, *array.shape[2:-2], window.span, array.shape[-1]
        whole = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
        return lax.slice(whole, [0] * x.ndim, sizes, (1, step, *[1] * len(others), window.dilation, 1))

    def one_row_of_taps(at: jax.Array) -> jax.Array:
        start, tap = at[0], at[1]
        terms = (
            part(x, row * rows.stride + tap, (start + by) * columns.stride, rows.stride, columns)
            * part(y, row, start + by, 1, Axis(1, 1))
            for row in range(0, rows.outputs, height)
            for by in range(across)
        )
        sums = written_out(total(terms))
        return sums.reshape(-1, *sums.shape[2:]).sum(0)

    turns = itertools.product(range(0, columns.outputs, across), range(0, rows.span, rows.dilation))
    sums = lax.map(one_row_of_taps, np.array([*turns]))
    return sums.reshape(-1, rows.taps, *sums.shape[1:]).sum(0)
