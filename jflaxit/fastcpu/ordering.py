"""What follows a layer whose result is stored with its batch last is computed in that order too.

XLA cancels the transpositions in between, so a run of such operations copies nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Order, Replacement

ELEMENTWISE = (
    *("add", "add_any", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sqrt", "rsqrt", "square"),
    *("integer_pow", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "convert_element_type"),
)


def reordered(function: Callable[..., jax.Array], atoms: Sequence[Any], order: Order) -> Replacement:
    """`function` takes and returns arrays with their axes in that order."""

    def compute(*arrays: jax.Array) -> jax.Array:
        result = function(*(jnp.transpose(array, order) if jnp.ndim(array) else array for array in arrays))
        return result.transpose(np.argsort(order))

    return Replacement(compute, atoms, order=order)


def elementwise(equation: core.JaxprEqn, graph: Graph) -> Replacement | None:
    if not (order := next(filter(None, map(graph.order, equation.invars)), None)):
        return None
    return reordered(functools.partial(equation.primitive.bind, **equation.params), equation.invars, order)
