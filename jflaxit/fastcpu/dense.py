"""The gradient of a dense layer's kernel, without transposing its largest array."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.windows import written_out


def summed_over_rows(x: jax.Array, y: jax.Array, precision: Any = None) -> jax.Array:
    """`x.T @ y`. The left operand is copied to be transposed, so among long ones it is the narrower."""
    if len(x) > x.shape[1] > y.shape[1]:
        return summed_over_rows(y, x, precision).T
    # Otherwise XLA would exchange the operands to spare a transposition of the result.
    return written_out(jnp.einsum("ra,rb->ab", x, y, precision=precision))


def _compute(count: int, precision: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    rows = math.prod(x.shape[:count])
    product = summed_over_rows(x.reshape(rows, -1), y.reshape(rows, -1), precision)
    return product.reshape(*x.shape[count:], *y.shape[count:])


def dot_general(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    (left, right), (batch, _) = equation.params["dimension_numbers"]
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if (
        batch
        or not [*left] == [*right] == [*range(len(left))]
        or any(each.dtype != jnp.float32 for each in avals)
    ):
        return None
    if not 0 < avals[2].size < min(avals[0].size, avals[1].size) or not left:
        return None
    return Replacement(functools.partial(_compute, len(left), equation.params["precision"]), equation.invars)
