"""The options for `jax.jit` that the forms need."""

from typing import Any

from jax.extend import core

from jflaxit.equations import nested

# By default XLA uses only half of an AVX-512 register.
_WITH_LOOP_KERNELS = {"xla_cpu_prefer_vector_width": 512}
#: Right for any program. XLA would compile a loop without a large product as one kernel, on one core.
COMPILER_OPTIONS = _WITH_LOOP_KERNELS | {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_LARGE_OPERAND = 1024


def _has_barrier(jaxpr: core.Jaxpr) -> bool:
    return any(each.primitive.name in ("optimization_barrier", "remat2") for each in nested(jaxpr))


def _is_tiny(jaxpr: core.Jaxpr) -> bool:
    products = (each for each in nested(jaxpr) if each.primitive.name == "dot_general")
    return all(atom.aval.size < _LARGE_OPERAND for product in products for atom in product.invars)


def compiler_options(step: core.Jaxpr, is_looped: bool) -> dict[str, Any]:
    """Loops stay kernels where that is safe: the tiny ones that split random keys are much faster so."""
    loops = (each for each in nested(step) if each.primitive.name in ("scan", "while"))
    bodies = [body for loop in loops for body in core.jaxprs_in_params(loop.params)]
    bodies += [step] if is_looped and _is_tiny(step) else []
    return COMPILER_OPTIONS if any(map(_has_barrier, bodies)) else _WITH_LOOP_KERNELS
