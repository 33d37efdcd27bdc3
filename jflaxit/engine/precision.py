"""Mixed precision: products and convolutions take bfloat16 operands, and all else stays float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit import fastcpu
from jflaxit.fastcpu.graph import Graph, Replacement

PRECISIONS = ("float32", "bfloat16")


def _with_narrow_operands(on_cpu: bool, equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    is_float32 = all(getattr(atom.aval, "dtype", None) == jnp.float32 for atom in equation.invars)
    # A precision that the network asks for by name is respected.
    if not is_float32 or equation.params["precision"] is not None:
        return None
    params = equation.params | {"preferred_element_type": jnp.dtype("float32")}

    def product(*operands: Any) -> Any:
        result = equation.primitive.bind(*(jnp.asarray(each, jnp.bfloat16) for each in operands), **params)
        # JAX 0.10 would fold a transposition into the product, and then have no routine for it.
        return jax.lax.optimization_barrier(result) if on_cpu else result

    return Replacement(product, equation.invars)


def evaluate_in_bfloat16(
    jaxpr: core.ClosedJaxpr, *args: Any, with_convolutions: bool, on_cpu: bool
) -> list[Any]:
    names = ["dot_general", "conv_general_dilated"] if with_convolutions else ["dot_general"]
    return fastcpu.evaluate(jaxpr, *args, rules=dict.fromkeys(names, partial(_with_narrow_operands, on_cpu)))
