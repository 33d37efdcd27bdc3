"""Questions about a trace: whether it equals another, and what it costs."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit import fastcpu
from jflaxit.engine.values import content_of

# One element read and written takes about as long as this many operations in a matrix product.
_COST_PER_ELEMENT = 10


def fingerprint(jaxpr: core.Jaxpr) -> list[Any]:
    """The operations and the constants, which is where a value drawn while tracing would show."""
    marks: list[Any] = [content_of(each) for each in jaxpr.consts if not isinstance(each, jax.core.Tracer)]
    for equation in jaxpr.eqns:
        marks.append(equation.primitive.name)
        marks += [content_of(atom.val) for atom in equation.invars if isinstance(atom, core.Literal)]
        marks += [fingerprint(inner) for inner in core.jaxprs_in_params(equation.params)]
    return marks + [content_of(atom.val) for atom in jaxpr.outvars if isinstance(atom, core.Literal)]


def same_computation(first: core.Jaxpr, second: core.Jaxpr) -> bool:
    if len(first.eqns) != len(second.eqns) or first.in_avals != second.in_avals:
        return False
    if fingerprint(first) != fingerprint(second):
        return False
    text = str(first)
    # The text shows a callback's name but not what it does.
    return "callback" not in text and text == str(second)


def loop_cost(jaxpr: Any) -> float:
    """Rough operations for one pass inside a compiled loop on a CPU."""
    cost = 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "conv_general_dilated" and not fastcpu.is_fast_in_a_loop(equation):
            return math.inf
        if inner := list(core.jaxprs_in_params(equation.params)):
            cost += equation.params.get("length", 1) * sum(map(loop_cost, inner))
            continue
        size = sum(math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
        cost += size * _COST_PER_ELEMENT
        if name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            cost += 2 * size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        elif name == "conv_general_dilated":
            cost += 2 * size * math.prod(equation.invars[1].aval.shape[:-1])
    return cost


def growth_of(jaxpr: core.Jaxpr, integer: Any) -> float:
    """The largest factor by which a trace multiplies one of its constants in integers; for a power, inf."""
    variables = jaxpr.constvars
    factors = {
        variable: 1.0 for variable, const in zip(variables, jaxpr.consts, strict=True) if const is integer
    }
    for equation in jaxpr.eqns:
        known = [factors.get(atom) for atom in equation.invars if not isinstance(atom, core.Literal)]
        is_integer = all(
            jnp.issubdtype(var.aval.dtype, jnp.signedinteger)
            for var in equation.outvars
            if hasattr(var.aval, "dtype")
        )
        if not is_integer or not any(known):
            continue
        factor, name = max(filter(None, known)), str(equation.params.get("name", equation.primitive.name))
        # JAX computes an integer power by shifting its exponent.
        if (
            "pow" in name
            or name in ("shift_left", "shift_right_logical")
            or (name == "mul" and len(known) == 2 and all(known))
        ):
            return math.inf
        if name == "mul":
            factor *= math.prod(
                abs(float(atom.val)) for atom in equation.invars if isinstance(atom, core.Literal)
            )
        if name in ("mul", "add", "sub", "neg", "convert_element_type"):
            factors |= dict.fromkeys(equation.outvars, factor)
    return max(factors.values(), default=0)
