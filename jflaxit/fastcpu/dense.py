"""The gradients of a dense layer, without transposing their largest array."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit.fastcpu import attention, stacks
from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.transposing import in_row_order
from jflaxit.fastcpu.windows import written_out

_FEW_ROWS, _LARGE_KERNEL = 32, 1 << 16


def summed_over_rows(x: jax.Array, y: jax.Array, precision: Any = None) -> jax.Array:
    """`x.T @ y`. The left operand is copied to be transposed, so among long ones it is the narrower."""
    if min(x.shape) > y.shape[1]:
        return summed_over_rows(y, x, precision).T
    return stacks.by_blocks(x, y, precision)


def _is_worth_exchanging(rows: int, kernel: Any) -> bool:
    return 0 < rows <= _FEW_ROWS and kernel.size >= _LARGE_KERNEL


def times_transposed(y: jax.Array, w: jax.Array, precision: Any = None) -> jax.Array:
    """`y @ w.T`. Few rows are quicker to transpose than a large kernel."""
    if not _is_worth_exchanging(len(y), w):
        return jnp.einsum("rb,ab->ra", y, w, precision=precision)
    return in_row_order(written_out(jnp.einsum("ab,rb->ar", w, y, precision=precision)).T)


def _kernel_gradient(count: int, precision: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    rows = math.prod(x.shape[:count])
    product = summed_over_rows(x.reshape(rows, -1), y.reshape(rows, -1), precision)
    return product.reshape(*x.shape[count:], *y.shape[count:])


def _input_gradient(precision: Any, y: jax.Array, w: jax.Array) -> jax.Array:
    return times_transposed(y.reshape(-1, y.shape[-1]), w, precision).reshape(*y.shape[:-1], len(w))


def dot_general(equation: core.JaxprEqn, graph: Graph) -> Replacement | None:
    (left, right), (batch, _) = equation.params["dimension_numbers"]
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    (first, second, result), precision = avals, equation.params["precision"]
    if not left or any(each.dtype != jnp.float32 or not each.size for each in avals):
        return None
    if batch:
        return attention.stacked_product(equation, graph)
    if [*left] == [*right] == [*range(len(left))] and result.size < max(first.size, second.size):
        return Replacement(functools.partial(_kernel_gradient, len(left), precision), equation.invars)
    is_sent_back = ([*left], [*right], second.ndim) == ([first.ndim - 1], [1], 2)
    if is_sent_back and _is_worth_exchanging(math.prod(first.shape[:-1]), second):
        return Replacement(functools.partial(_input_gradient, precision), equation.invars)
    return None
