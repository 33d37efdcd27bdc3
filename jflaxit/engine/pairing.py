"""Catches a hook that broadcasts a column against a row, and so compares every output with every target."""

from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from jflaxit.equations import variables
from jflaxit.errors import HookError

_OUTPUT, _TARGET = "jflaxit output", "jflaxit target"


def _is_one_per_sample(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) and leaf.shape[1:] in ((), (1,)) and leaf.size > 1


def paired(output: Any, target: Any) -> tuple[Any, Any]:
    """The same values. If both have one number a sample, `check_pairs` follows those through the trace."""
    if not all(any(map(_is_one_per_sample, jax.tree.leaves(tree))) for tree in (output, target)):
        return output, target

    def marked(tree: Any, name: str) -> Any:
        return jax.tree.map(lambda x: checkpoint_name(x, name) if _is_one_per_sample(x) else x, tree)

    return marked(output, _OUTPUT), marked(target, _TARGET)


def _meets_crosswise(equation: Any, origins: dict[core.Var, set[str]], rows: int) -> bool:
    shapes = [(getattr(var.aval, "shape", None), origins.get(var)) for var in variables(equation.invars)]
    is_square = any(getattr(var.aval, "shape", None) == (rows, rows) for var in equation.outvars)
    if not is_square or equation.primitive.name == "dot_general":
        return False
    return any(
        ((rows, 1), {down}) in shapes and (((rows,), {across}) in shapes or ((1, rows), {across}) in shapes)
        for down, across in [(_OUTPUT, _TARGET), (_TARGET, _OUTPUT)]
    )


def check_pairs(jaxpr: core.Jaxpr) -> None:
    """Outputs against outputs or targets against targets, as in a ranking loss, are let be."""
    origins: dict[core.Var, set[str]] = {}
    rows = 0
    for equation in jaxpr.eqns:
        results: list[Any] = equation.outvars
        if equation.primitive.name == "name" and equation.params["name"] in (_OUTPUT, _TARGET):
            origins[results[0]], rows = {equation.params["name"]}, results[0].aval.shape[0]
        elif known := [origins[var] for var in variables(equation.invars) if var in origins]:
            if _meets_crosswise(equation, origins, rows):
                raise HookError(
                    f"A hook combines self.output and self.ground_truth in the shapes ({rows}, 1) and "
                    f"({rows},) into ({rows}, {rows}): every output with every target. Give both one shape, "
                    "such as by .reshape(-1). If all pairs are meant, say so with jnp.broadcast_to."
                )
            origins |= dict.fromkeys(results, set().union(*known))
