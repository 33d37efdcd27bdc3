"""Mixed precision: products and convolutions take bfloat16 operands, and all else stays float32."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from jflaxit import fastcpu

PRECISIONS = ("float32", "bfloat16")


def _with_narrow_operands(equation: core.JaxprEqn, makers: dict) -> tuple[Callable, list] | None:
    is_float32 = all(getattr(atom.aval, "dtype", None) == jnp.float32 for atom in equation.invars)
    # A precision that the network asks for by name is respected.
    if not is_float32 or equation.params["precision"] is not None:
        return None
    params = equation.params | {"preferred_element_type": jnp.dtype("float32")}

    def product(*operands: Any) -> Any:
        return equation.primitive.bind(*(jnp.asarray(each, jnp.bfloat16) for each in operands), **params)

    return product, equation.invars


def evaluate_in_bfloat16(jaxpr: core.ClosedJaxpr, *args: Any) -> list[Any]:
    rules = dict.fromkeys(["dot_general", "conv_general_dilated"], _with_narrow_operands)
    return fastcpu.evaluate(jaxpr, *args, rules=rules)
