"""The parts of a `scan` equation, and rows that it can compute more quickly than read."""

from typing import Any

import jax
from jax import lax
from jax.extend import core

from jflaxit.equations import Equations, inputs_of, outputs_of, read, run, upstream
from jflaxit.fastcpu.graph import Graph, Replacement

_CHEAP = ("add", "sub", "mul", "neg", "one_minus_square")


def _count_stacked(outer: Any, inner: Any) -> int:
    return sum(whole.aval.ndim > part.aval.ndim for whole, part in zip(outer, inner, strict=True))


class Scan:
    """The variables of its body, by their roles."""

    def __init__(self, equation: core.JaxprEqn) -> None:
        self.options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        body = self.body = equation.params["jaxpr"]
        carried = len(body.outvars) - _count_stacked(equation.outvars, body.outvars)
        end = len(body.invars) - _count_stacked(equation.invars, body.invars)
        self.fixed, self.rows = body.invars[: end - carried], body.invars[end:]
        self.carry = dict(zip(body.invars[end - carried : end], body.outvars, strict=False))
        self.results = body.outvars[carried:]


def _recipe(stack: Any, others: dict, graph: Graph) -> tuple[Any, Equations, dict] | None:
    """How an earlier scan made each row of `stack` from `others`: its body, the steps, and what they read."""
    maker = graph.maker(stack)
    if not maker or maker.primitive is not lax.scan_p:
        return None
    earlier = Scan(maker)
    stacks = maker.outvars[len(earlier.carry) :]
    cheap = [each for each in earlier.body.eqns if each.primitive.name in _CHEAP]
    costly = outputs_of([each for each in earlier.body.eqns if each.primitive.name not in _CHEAP])
    pairs = zip(earlier.results, stacks, strict=True)
    sources = {var: others[whole] for var, whole in pairs if whole in others and var in costly}
    steps = upstream(cheap, earlier.results[stacks.index(stack)]) if stack in stacks else []
    return (earlier.body, steps, sources) if steps and {*inputs_of(steps)} <= sources.keys() else None


def with_fewer_rows(equation: core.JaxprEqn, graph: Graph) -> Replacement | None:
    """A gradient's loop is given both a sigmoid `s` and `s * (1 - s)`. The second need not be stored."""
    loop = Scan(equation)
    stacks = dict(zip(loop.rows, equation.invars[len(equation.invars) - len(loop.rows) :], strict=True))
    by_stack = {stack: row for row, stack in stacks.items()}
    recipes = {row: recipe for row, stack in stacks.items() if (recipe := _recipe(stack, by_stack, graph))}
    if not recipes:
        return None

    def compute(*operands: jax.Array) -> Any:
        values = dict(zip(loop.body.invars, operands, strict=True))
        kept = [row for row in loop.rows if row not in recipes]

        def step(carry: list, row: list) -> tuple[list, list]:
            known = values | dict(zip([*loop.carry, *kept], [*carry, *row], strict=True))
            for var, (body, steps, sources) in recipes.items():
                known[var] = run(body, steps, {k: known[v] for k, v in sources.items()})[steps[-1].outvars[0]]
            known |= run(loop.body, loop.body.eqns, known)
            return read(loop.carry.values(), known), read(loop.results, known)

        return lax.scan(step, read(loop.carry, values), read(kept, values), **loop.options)

    return Replacement(compute, equation.invars, is_final=False)
