"""Taking along one axis, as an embedding or a nearest-neighbour resize does, by copying whole rows."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.windows import written_out

_MIN_SIZE, _MIN_ROW = 1 << 16, 16


def _inner_axis(
    whole: Any, indices: Any, part: Any, windows: tuple, dropped: tuple, indexed: tuple
) -> int | None:
    """The axis, if it is not the first and `part` is `whole` with a list of indices in its place."""
    if len(indexed) != 1 or dropped != indexed or indices.shape[1:] != (1,) or not (axis := indexed[0]):
        return None
    is_in_place = part.shape == (*whole.shape[:axis], indices.shape[0], *whole.shape[axis + 1 :])
    is_large = (
        part.size >= _MIN_SIZE and whole.size < 1 << 31 and math.prod(whole.shape[axis + 1 :]) >= _MIN_ROW
    )
    return axis if is_in_place and is_large and axis not in windows else None


def _rows(shape: tuple[int, ...], axis: int, indices: jax.Array) -> jax.Array:
    """The indices among all rows, where XLA would move the axis to the front and back again."""
    inside = jnp.clip(indices[:, 0].astype(jnp.int32), 0, shape[axis] - 1)
    return (jnp.arange(math.prod(shape[:axis]))[:, None] * shape[axis] + inside[None]).ravel()


def take_rows(axis: int, x: jax.Array, indices: jax.Array) -> jax.Array:
    # XLA would compute `x` inside the lookup, one number at a time.
    rows = written_out(x).reshape(-1, math.prod(x.shape[axis + 1 :])).at[_rows(x.shape, axis, indices)]
    return written_out(rows.get(mode="promise_in_bounds")).reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


def _add(axis: int, x: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    width = math.prod(x.shape[axis + 1 :])
    # As in XLA, an index out of range reads the nearest row but adds to none.
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))
    is_inside = jnp.tile((indices[:, 0] >= 0) & (indices[:, 0] < x.shape[axis]), math.prod(x.shape[:axis]))
    rows = jnp.where(is_inside, _rows(x.shape, axis, indices), x.size // width)
    return (
        jnp.asarray(x)
        .reshape(-1, width)
        .at[rows]
        .add(updates.reshape(-1, width), mode="drop")
        .reshape(x.shape)
    )


def _is_in_bounds(equation: core.JaxprEqn) -> bool:
    return equation.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS


def gather(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    atoms: list[Any] = [*equation.invars, *equation.outvars]
    whole, indices, part = (atom.aval for atom in atoms)
    numbers = equation.params["dimension_numbers"]
    axis = _inner_axis(whole, indices, part, *numbers[:3])
    if axis and _is_in_bounds(equation):
        return Replacement(functools.partial(take_rows, axis), equation.invars)
    if (
        numbers.start_index_map != (0,)
        or part.size < _MIN_SIZE
        or max(equation.params["slice_sizes"]) < _MIN_ROW
    ):
        return None
    # Inside the loop of what follows, XLA would look up each number by itself.
    return Replacement(
        lambda *operands: written_out(equation.primitive.bind(*operands, **equation.params)), equation.invars
    )


def scatter_add(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    whole, indices, part = (atom.aval for atom in equation.invars)
    axis = _inner_axis(whole, indices, part, *equation.params["dimension_numbers"][:3])
    return (
        Replacement(functools.partial(_add, axis), equation.invars)
        if axis and _is_in_bounds(equation)
        else None
    )
