"""Evaluate a jaxpr with some of its equations replaced."""

import functools
from typing import Any

import jax
from jax.extend import core

from jflaxit.fastcpu.bits import random_bits
from jflaxit.fastcpu.convolution import convolution
from jflaxit.fastcpu.dense import dot_general
from jflaxit.fastcpu.graph import Graph, Replacement, Rules
from jflaxit.fastcpu.lookup import gather, scatter_add
from jflaxit.fastcpu.loops import scan
from jflaxit.fastcpu.pooling import pool, pool_gradient
from jflaxit.fastcpu.sums import reduce_sum

_RULES: Rules = {
    "conv_general_dilated": convolution,
    "reduce_window_max": pool,
    "reduce_window_min": pool,
    "reduce_window_sum": pool,
    "select_and_scatter_add": pool_gradient,
    "reduce_sum": reduce_sum,
    "random_bits": random_bits,
    "dot_general": dot_general,
    "gather": gather,
    "scatter-add": scatter_add,
    "scan": scan,
}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "scan", "while", "cond"}


def _has_rule(equation: core.JaxprEqn, rules: Rules) -> bool:
    name = equation.primitive.name
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return name in rules or (name in _CALLS and any(_has_rule(each, rules) for each in inner))


def has_convolution(jaxpr: core.Jaxpr) -> bool:
    return any(_has_rule(equation, {"conv_general_dilated": convolution}) for equation in jaxpr.eqns)


def _rewritten(param: Any, rules: Rules) -> Any:
    """A parameter of a call, a loop or a branch, with the jaxprs in it rewritten."""
    if type(param) is tuple:
        return tuple(_rewritten(each, rules) for each in param)
    if not isinstance(param, core.Jaxpr | core.ClosedJaxpr):
        return param
    closed = param if isinstance(param, core.ClosedJaxpr) else core.ClosedJaxpr(param, ())
    if closed.effects or not any(_has_rule(each, rules) for each in closed.jaxpr.eqns):
        return param
    new = jax.make_jaxpr(functools.partial(evaluate, closed, rules=rules))(*closed.in_avals)
    if closed is param:
        return new
    return param if new.consts else new.jaxpr  # An open jaxpr has no place for constants.


def _applied(replacement: Replacement, operands: list[Any], rules: Rules) -> list[Any]:
    if replacement.is_final:
        return jax.tree.leaves(replacement.function(*operands))
    return evaluate(jax.make_jaxpr(replacement.function)(*operands), *operands, rules=rules)


def evaluate(closed: core.ClosedJaxpr, *args: Any, rules: Rules = _RULES) -> list[Any]:
    """What `jaxpr_as_fun(closed)(*args)` returns, up to rounding. Call it under `jax.jit`, for a CPU."""
    graph = Graph(closed, args)
    for equation in closed.jaxpr.eqns:
        primitive, params, variables = equation.primitive, equation.params, equation.outvars
        rule = rules.get(primitive.name) if variables else None
        if rule and graph.is_computed(variables[0]):
            continue
        with equation.ctx.manager:
            if replacement := rule and rule(equation, graph):
                results = _applied(replacement, graph.read(replacement.operands), rules)
                variables = [*variables, *replacement.also]
            else:
                if primitive.name in _CALLS:
                    params = {name: _rewritten(param, rules) for name, param in params.items()}
                result = primitive.bind(*graph.read(equation.invars), **primitive.get_bind_params(params))
                results = result if primitive.multiple_results else [result]
        graph.values.update(zip(variables, results, strict=True))
    return graph.read(closed.jaxpr.outvars)
