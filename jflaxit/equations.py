"""Parts of a jaxpr: finding them, and running them by themselves."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

Equations = Sequence[core.JaxprEqn]


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def read(atoms: Iterable[Any], values: dict) -> list[Any]:
    return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]


def outputs_of(equations: Equations) -> list[core.Var]:
    return [var for equation in equations for var in equation.outvars if not isinstance(var, core.DropVar)]


def inputs_of(equations: Equations) -> list[core.Var]:
    """What they read and do not compute themselves."""
    own = set(outputs_of(equations))
    return list({var: None for equation in equations for var in variables(equation.invars) if var not in own})


def run(jaxpr: core.Jaxpr, equations: Equations, values: dict) -> dict:
    """The values that some of the equations of `jaxpr` compute from the known `values`."""
    inputs, outputs = inputs_of(equations), outputs_of(equations)
    effects = {effect for equation in equations for effect in equation.effects}
    part = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=list(equations), effects=effects)
    return dict(zip(outputs, jax.core.eval_jaxpr(part, [], *read(inputs, values)), strict=True))


def downstream(equations: Equations, sources: Iterable[Any]) -> list[core.JaxprEqn]:
    reached, found = set(variables(sources)), []
    for equation in equations:
        if not reached.isdisjoint(variables(equation.invars)):
            found.append(equation)
            reached.update(equation.outvars)
    return found


def upstream(equations: Equations, target: Any) -> list[core.JaxprEqn]:
    needed, found = set(variables([target])), []
    for equation in reversed(equations):
        if not needed.isdisjoint(equation.outvars):
            found.append(equation)
            needed.update(variables(equation.invars))
    return found[::-1]


def nested(jaxpr: core.Jaxpr) -> Iterator[Any]:
    """Its equations, and those of the calls, loops and branches among them."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from nested(inner)


def uses_refs(equations: Equations) -> bool:
    """A write to a `jax.Ref` has no result, so `downstream` and `upstream` cannot tell what it affects."""
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for each in equations for atom in each.invars)


def pruned(jaxpr: core.Jaxpr, wanted: Sequence[bool] | None = None) -> tuple[core.Jaxpr, list[bool]]:
    """Without what the `wanted` outputs, by default all, do not need; and which constants and inputs they do.

    The constants that are left become its first inputs.
    """
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return dce_jaxpr(opened, [True] * len(jaxpr.outvars) if wanted is None else wanted)
