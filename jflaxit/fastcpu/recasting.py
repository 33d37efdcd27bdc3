"""A layer as an equal one of another shape, for which there is a faster form."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.fastcpu.layer import Layer, Role, kernel_by_phase
from jflaxit.fastcpu.windows import Axis, pad, written_out


class Folded(NamedTuple):
    """The positions within a stride become input channels."""

    original: Layer

    @property
    def layer(self) -> Layer:
        rows, columns = map(Axis.folded, self.original.plane)
        # The forms expect a sequence to run along the columns.
        rows, columns = (columns, rows) if columns == Axis(1, 1) else (rows, columns)
        return self.original._replace(
            rows=rows, columns=columns, before=self.original.phases * self.original.before
        )

    def inputs(self, x: jax.Array) -> jax.Array:
        pairs = [(axis, axis.folded()) for axis in self.original.plane]
        widths = [(old.low, new.inputs * old.stride - old.low - old.inputs) for old, new in pairs]
        sizes = [size for old, new in pairs for size in (new.inputs, old.stride)]
        x = pad(x, [(0, 0), *widths, (0, 0)]).reshape(len(x), *sizes, -1).swapaxes(2, 3)
        return x.reshape([axis.inputs for axis in self.layer.axes])

    def kernel(self, w: jax.Array) -> jax.Array:
        return kernel_by_phase(self.original, w).swapaxes(1, 2).reshape(self.layer.kernel_shape)

    def outputs(self, y: jax.Array) -> jax.Array:
        return y.reshape(self.original.output_shape)


class Widened(NamedTuple):
    """Some neighbouring outputs become output channels. At that longer stride, fewer windows overlap."""

    original: Layer
    #: Along the rows and the columns.
    counts: tuple[int, ...]

    @property
    def layer(self) -> Layer:
        rows, columns = (
            axis._replace(
                outputs=-(-axis.outputs // count),
                taps=axis.taps + (count - 1) * axis.stride,
                stride=axis.stride * count,
            )
            for axis, count in zip(self.original.plane, self.counts, strict=True)
        )
        return self.original._replace(
            rows=rows, columns=columns, after=self.original.after * math.prod(self.counts)
        )

    def inputs(self, x: jax.Array) -> jax.Array:
        return x

    def kernel(self, w: jax.Array) -> jax.Array:
        def moved(place: tuple[int, ...]) -> jax.Array:
            sides = zip(place, self.counts, self.original.plane, strict=True)
            return pad(
                w, [(by * a.stride, (count - 1 - by) * a.stride) for by, count, a in sides] + [(0, 0)] * 2
            )

        return jnp.concatenate([*map(moved, np.ndindex(self.counts))], 3)

    def outputs(self, y: jax.Array) -> jax.Array:
        batch, height, width, after = self.original.output_shape
        y = y.reshape(*y.shape[:3], *self.counts, after).swapaxes(2, 3)
        return y.reshape(batch, y.shape[1] * y.shape[2], -1, after)[:, :height, :width]


Recast = Folded | Widened


def _transposed(function: Callable, shape: Sequence[int]) -> Callable:
    transpose = jax.linear_transpose(function, jax.ShapeDtypeStruct(shape, jnp.float32))
    return lambda array: transpose(array)[0]


def products(recast: Recast, inner: Callable, roles: Sequence[Role], arrays: dict) -> list[jax.Array]:
    """`inner(arrays)` computes the same products of the recast layer."""
    old = recast.original
    there = {
        "x": recast.inputs,
        "w": recast.kernel,
        "y": _transposed(recast.outputs, recast.layer.output_shape),
    }
    back = {
        "forward": recast.outputs,
        "input_gradient": _transposed(recast.inputs, [axis.inputs for axis in old.axes]),
        "kernel_gradient": _transposed(recast.kernel, old.kernel_shape),
    }
    results = inner({name: written_out(there[name](array)) for name, array in arrays.items()})
    return [back[role](written_out(result)) for role, result in zip(roles, results, strict=True)]
