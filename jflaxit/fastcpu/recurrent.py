"""What each step of a loop waits for: products, whose weights are laid out once before it, and gates."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jflaxit.equations import Equations, downstream, nested, outputs_of
from jflaxit.fastcpu.transposing import in_row_order, transposed
from jflaxit.fastcpu.windows import VECTOR, total, written_out

# XLA runs a product of up to so many rows and weights on one core, but shares a stack of them among several.
_UNSHARED_ROWS, _UNSHARED_WEIGHTS = 64, 1 << 16
_BLOCKS, _WORTH_SHARING = 4, 1 << 20
_LARGE_GATE = 1 << 11


def _has_fixed_weight(equation: core.JaxprEqn, fixed: dict) -> bool:
    if equation.primitive is not lax.dot_general_p or equation.invars[1] not in [*fixed]:
        return False
    (_, right), batch = equation.params["dimension_numbers"]
    return (fixed[equation.invars[1]].ndim, len(right), batch) == (2, 1, ((), ()))


def _fix(weight: jax.Array, fixed: dict) -> core.Var:
    variable = core.Var(jax.typeof(weight))
    fixed[variable] = weight
    return variable


def _upright(equation: core.JaxprEqn, fixed: dict) -> core.JaxprEqn:
    """A product with a transposed weight would transpose it at every step."""
    if not _has_fixed_weight(equation, fixed):
        return equation
    (x, weight), ((left, right), batch) = equation.invars, equation.params["dimension_numbers"]
    if right == (0,):
        return equation
    params = equation.params | {"dimension_numbers": ((left, (0,)), batch)}
    return equation.replace(invars=[x, _fix(transposed(fixed[weight]), fixed)], params=params)


def _stacked(precision: Any, w: jax.Array, *xs: jax.Array) -> list[jax.Array]:
    return [*written_out(jnp.matmul(written_out(jnp.stack(xs)), w, precision=precision))]


def _by_outputs(precision: Any, w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.concatenate(_stacked(precision, w, *[x] * _BLOCKS), 1)


def _by_inputs(precision: Any, w: jax.Array, x: jax.Array) -> jax.Array:
    return total(_stacked(precision, w, *jnp.split(x, _BLOCKS, 1)))


def _as_one_stack(products: list[Any], fixed: dict) -> core.JaxprEqn | None:
    """Several products of one shape, such as a cell's gates, or the blocks of a single one."""
    xs, weights = [each.invars[0] for each in products], [fixed[each.invars[1]] for each in products]
    rows, w = xs[0].aval.shape[0], weights[0]
    if rows > _UNSHARED_ROWS or w.size > _UNSHARED_WEIGHTS or len(xs) * rows * w.size < _WORTH_SHARING:
        return None
    form: Any
    if len(products) > 1:
        form, w = _stacked, jnp.stack(weights)
    elif max(w.shape) % (_BLOCKS * VECTOR):
        return None
    elif len(w) > w.shape[1]:
        form, w = _by_inputs, w.reshape(_BLOCKS, -1, w.shape[1])
    else:
        form, w = _by_outputs, in_row_order(w.reshape(len(w), _BLOCKS, -1).swapaxes(0, 1))
    function = jax.jit(functools.partial(form, products[0].params["precision"]))
    (call,) = jax.make_jaxpr(function)(w, *(x.aval for x in xs)).eqns
    return call.replace(invars=[_fix(w, fixed), *xs], outvars=[each.outvars[0] for each in products])


def _kind(equation: Any, fixed: dict) -> tuple | None:
    """Equal for products that fit into one stack."""
    avals = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not _has_fixed_weight(equation, fixed) or any((a.ndim, a.dtype) != (2, jnp.float32) for a in avals):
        return None
    is_by_rows = equation.params["dimension_numbers"][0] == ((1,), (0,))
    return (avals[0].shape, avals[1].shape, equation.params["precision"]) if is_by_rows else None


def with_prepared_weights(equations: Equations, fixed: dict) -> list[core.JaxprEqn]:
    """An equal body for a loop. It reads new variables, which are added to `fixed`."""
    body = [_upright(equation, fixed) for equation in equations]
    for kind in dict.fromkeys(filter(None, (_kind(equation, fixed) for equation in body))):
        alike = [equation for equation in body if _kind(equation, fixed) == kind]
        later = {id(equation) for equation in downstream(body, outputs_of(alike))}
        together = [equation for equation in alike if id(equation) not in later]
        if stack := _as_one_stack(together, fixed):
            others = [equation for equation in body if not any(equation is each for each in together)]
            earlier = [equation for equation in others if id(equation) not in later]
            body = [*earlier, stack, *(equation for equation in others if id(equation) in later)]
    return body


def _is_large_gate(equation: Any) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in nested(jaxpr))
    is_sigmoid = any(each.primitive is lax.logistic_p for each in (equation, *inner))
    return is_sigmoid and len(equation.outvars) == 1 and equation.outvars[0].aval.size >= _LARGE_GATE


def with_stored_gates(equations: Equations) -> list[core.JaxprEqn]:
    """An equal body. XLA would make one loop of a whole cell, and not vectorize it."""
    body = []
    for equation in equations:
        if _is_large_gate(equation):
            gate = core.Var(equation.outvars[0].aval)
            (barrier,) = jax.make_jaxpr(written_out)(gate.aval).eqns
            body += [
                equation.replace(outvars=[gate]),
                barrier.replace(invars=[gate], outvars=equation.outvars),
            ]
        else:
            body.append(equation)
    return body
