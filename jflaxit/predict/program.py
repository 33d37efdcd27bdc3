"""Turns the trace of one sample into a program for any number of them, apart from its weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jflaxit import fastcpu
from jflaxit.distributed import on_host
from jflaxit.predict.bundle import ANYWHERE, ON_CPU, Programs

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def needed_inputs(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether the outputs depend on it."""
    return _pruned(jaxpr)[1][len(jaxpr.constvars) :]


def _pruned(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Without what the outputs do not need. The constants that are left become its first inputs."""
    opened = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return dce_jaxpr(opened, [True] * len(jaxpr.outvars))


def export_programs(
    trace: core.ClosedJaxpr, outputs: Any, cpu_rows: int | None
) -> tuple[Programs, list[np.ndarray]]:
    """The programs of `(weights, needed inputs)`, and the weights.

    `trace` is that of a batch of one sample. Mapping it over the rows works for any network, where a
    symbolic batch size would stop at the first `len(x)`. `outputs` gives the results' structure.
    """
    jaxpr, needed = _pruned(trace.jaxpr)
    constants = [value for value, is_needed in zip(trace.consts, needed, strict=False) if is_needed]
    is_weight = [not jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key) for value in constants]
    weights = [on_host(value) for value, kept in zip(constants, is_weight, strict=True) if kept]

    def compute(weights: Sequence[jax.Array], inputs: Sequence[jax.Array]) -> Any:
        given = iter(weights)
        values = [next(given) if kept else key for key, kept in zip(constants, is_weight, strict=True)]

        def one(*row: jax.Array) -> list[jax.Array]:
            results = jax.core.eval_jaxpr(jaxpr, [], *values, *(part[None] for part in row))
            # A network that ends in squeeze() has dropped the axis of its one sample already.
            return [result[0] if jnp.shape(result)[:1] == (1,) else result for result in results]

        return _plain(jax.tree.unflatten(jax.tree.structure(outputs), jax.vmap(one)(*inputs)))

    def compute_on_cpu(*arguments: Any) -> Any:
        closed, results = jax.make_jaxpr(compute, return_shape=True)(*arguments)
        return jax.tree.unflatten(
            jax.tree.structure(results), fastcpu.evaluate(closed, *jax.tree.leaves(arguments))
        )

    def export(function: Callable, rows: Any, platforms: Sequence[str]) -> jax.export.Exported:
        avals: list[Any] = [variable.aval for variable in jaxpr.invars[len(constants) :]]
        inputs = [jax.ShapeDtypeStruct((rows, *aval.shape[1:]), aval.dtype) for aval in avals]
        shapes = [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights]
        return jax.export.export(jax.jit(function), platforms=platforms)(shapes, inputs)

    programs = {ANYWHERE: export(compute, jax.export.symbolic_shape("rows")[0], _PLATFORMS)}
    if cpu_rows and fastcpu.has_convolution(jaxpr):
        programs[ON_CPU] = export(compute_on_cpu, cpu_rows, ["cpu"])
    return programs, weights


def _plain(tree: Any) -> Any:
    """In dicts and tuples, since the user's own classes are not there when the program is loaded."""
    if isinstance(tree, Mapping):
        return {str(key): _plain(value) for key, value in tree.items()}
    if type(tree) in (tuple, list):
        return tuple(map(_plain, tree))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {jax.tree_util.keystr(path, simple=True): _plain(child) for path, child in children}
