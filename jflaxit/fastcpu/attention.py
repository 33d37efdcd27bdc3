"""Stacks of products with one large operand, such as attention's weights, which is read as it lies."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.windows import written_out

_MIN_SIZE = 1 << 16


def _groups(equation: core.JaxprEqn, side: int) -> tuple[list[int], list[int], list[int]]:
    """The axes of an operand that number the products, that stay in the result, and that are summed over."""
    summed, stack = ([*each[side]] for each in equation.params["dimension_numbers"])
    operand: Any = equation.invars[side]
    return stack, [axis for axis in range(operand.aval.ndim) if axis not in (*stack, *summed)], summed


def _as_stack(x: jax.Array, *groups: list[int]) -> jax.Array:
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(sizes)


def _product(equation: Any, left: int, *operands: jax.Array) -> jax.Array:
    stack, kept, summed = _groups(equation, 1 - left)
    x, y = (
        _as_stack(operands[left], *_groups(equation, left)),
        _as_stack(operands[1 - left], stack, summed, kept),
    )
    product = written_out(jnp.matmul(written_out(x), written_out(y), precision=equation.params["precision"]))
    return (product.mT if left else product).reshape(equation.outvars[0].aval.shape)


def stacked_product(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    large = int(avals[1].size > avals[0].size)
    if avals[large].size < max(_MIN_SIZE, avals[1 - large].size + 1, avals[2].size + 1):
        return None
    stack, kept, summed = (
        [a for a in group if avals[large].shape[a] > 1] for group in _groups(equation, large)
    )
    for left, order in (large, stack + kept + summed), (1 - large, stack + summed + kept):
        if order == sorted(order):
            return Replacement(functools.partial(_product, equation, left), equation.invars)
    return None
