"""Mixed precision: products and convolutions take bfloat16 operands, and all else stays float32."""

from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jflaxit import fastcpu
from jflaxit.fastcpu.graph import Graph, Replacement

PRECISIONS = ("float32", "bfloat16")


def _with_narrow_operands(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    is_float32 = all(getattr(atom.aval, "dtype", None) == jnp.float32 for atom in equation.invars)
    # A precision that the network asks for by name is respected.
    if not is_float32 or equation.params["precision"] is not None:
        return None
    params = equation.params | {"preferred_element_type": jnp.dtype("float32")}

    def product(*operands: Any) -> Any:
        return equation.primitive.bind(*(jnp.asarray(each, jnp.bfloat16) for each in operands), **params)

    return Replacement(product, equation.invars)


def evaluate_in_bfloat16(jaxpr: core.Jaxpr, *args: Any, with_convolutions: bool) -> list[Any]:
    names = ["dot_general", "conv_general_dilated"] if with_convolutions else ["dot_general"]
    return fastcpu.evaluate(jaxpr, *args, rules=dict.fromkeys(names, _with_narrow_operands))
