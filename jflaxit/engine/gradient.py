"""Gradients of a loss that was computed before anyone asked for them.

A step runs its forward pass first and names the optimizer later, which `jax.grad` cannot follow. So while
a step is traced, `request_gradient` only leaves a marker. `evaluate` then replaces each marker with the
gradient of the part of the trace that leads from the parameters to the loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from jflaxit.equations import downstream, read, run, upstream, uses_refs
from jflaxit.errors import HookError

_marker = core.Primitive("gradient")
_marker.multiple_results = True
_marker.def_abstract_eval(
    lambda loss, *arrays, count, hook_name: [*arrays[:count], *[jax.core.ShapedArray((), jnp.bool_)] * count]
)

Gradient = tuple[list[jax.Array], list[Any]]


def request_gradient(
    loss: jax.Array, params: Sequence[jax.Array], outdated: Sequence[jax.Array], hook_name: str
) -> Gradient:
    """The gradient for each parameter, and whether the loss reaches that parameter at all.

    `outdated` are the values that they had before earlier updates in this step.
    """
    outputs = _marker.bind(loss, *params, *outdated, count=len(params), hook_name=hook_name)
    return outputs[: len(params)], outputs[len(params) :]


def _outdated_output() -> HookError:
    return HookError(
        "A part of a loss comes from a forward pass that ran before an earlier update or edit of the "
        "optimizer's parameters, so its gradient would be lost. Call the network again in the hook, or add "
        "the losses up and update once. If no gradient is meant, use jax.lax.stop_gradient in the hook."
    )


@jax.custom_vjp
def refusing_gradient(outdated: jax.Array, param: jax.Array) -> jax.Array:
    """`outdated`, such that a gradient for `param` is refused if it has to pass through."""
    return outdated


def _refuse(_: None, grad: Any) -> tuple[None, None]:
    if not isinstance(grad, SymbolicZero):
        raise _outdated_output()
    return None, None


refusing_gradient.defvjp(lambda outdated, _: (outdated.value, None), _refuse, symbolic_zeros=True)


def _value_and_gradient(function: Callable, params: list[jax.Array]) -> tuple[Any, Any, Gradient]:
    reached = [False] * len(params)

    @jax.custom_vjp
    def note_reached(values: list[jax.Array]) -> list[jax.Array]:
        return values

    def backward(_: None, grads: list[Any]) -> tuple[list[Any]]:
        reached[:] = [not isinstance(grad, SymbolicZero) for grad in grads]
        return ([grad if is_reached else None for grad, is_reached in zip(grads, reached, strict=True)],)

    note_reached.defvjp(lambda values: ([each.value for each in values], None), backward, symbolic_zeros=True)
    (loss, aux), grads = jax.value_and_grad(lambda p: function(note_reached(p)), has_aux=True)(params)
    return loss, aux, (grads, reached)


def differentiate(function: Callable, params: list[jax.Array], hook_name: str) -> tuple[Any, Any, Gradient]:
    """`function(params)` gives `(loss, aux)`. Returns those two and the gradient, as above."""
    loss, aux, (grads, reached) = _value_and_gradient(function, params)
    if not any(reached):
        raise HookError(
            f"The loss of {hook_name} does not depend on any parameter of its optimizer, so nothing would "
            "be learnt. Check that the optimizer was made from this network's parameters, and that the loss "
            "is computed from an output of this step (not through argmax, NumPy or stop_gradient)."
        )
    return loss, aux, (grads, reached)


def evaluate(jaxpr: core.Jaxpr, whole_first: bool) -> list[Any]:
    """Evaluate a trace that has no inputs, computing the gradients that it requests.

    With `whole_first` no weight is updated until the whole gradient is known, so none has to be copied.
    """
    values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    # Markers stay out of `earlier`, so a gradient never flows through an earlier optimizer's update.
    earlier: list[core.JaxprEqn] = []
    waiting: list[core.JaxprEqn] = []
    for equation in jaxpr.eqns:
        if equation.primitive is not _marker:
            earlier.append(equation)
            waiting.append(equation)
            continue
        loss, *arrays = equation.invars
        count, hook_name = equation.params["count"], equation.params["hook_name"]
        params, outdated = arrays[:count], arrays[count:]
        dependent = downstream(earlier, params)
        if uses_refs(dependent):
            raise HookError(
                "A network or a hook computes with a jax.Ref, whose writes its gradient cannot follow. "
                "Use array.at[index].set(value), or put that part into a jax.jit of its own."
            )
        path = upstream(dependent, loss)
        # What hangs on the parameters waits for the differentiated pass, so that it is computed only once.
        later, on_path = set(map(id, dependent)), set(map(id, path))
        values |= run(jaxpr, [each for each in waiting if id(each) not in later], values)
        waiting = [each for each in waiting if id(each) in later and id(each) not in on_path]
        computed, (grads, reached) = _along(jaxpr, path, values, loss, params, hook_name)
        values |= computed
        if outdated and _reaches(jaxpr, earlier, values, loss, outdated, params):
            raise _outdated_output()
        grads = jax.lax.optimization_barrier(grads) if whole_first else grads
        values |= zip(equation.outvars, [*grads, *map(jnp.asarray, reached)], strict=True)
    values |= run(jaxpr, waiting, values)
    return read(jaxpr.outvars, values)


def _reaches(
    jaxpr: core.Jaxpr, equations: list[core.JaxprEqn], values: dict, loss: Any, sources: list, params: list
) -> bool:
    """Whether a gradient flows from the loss to the sources by a way that passes none of the parameters."""
    barred = set(params)
    path = upstream(
        downstream([each for each in equations if barred.isdisjoint(each.outvars)], sources), loss
    )

    def loss_of(arrays: list[jax.Array]) -> tuple[jax.Array, None]:
        return run(jaxpr, path, values | dict(zip(sources, arrays, strict=True)))[loss], None

    reached: list[Any] = []
    if path:
        jax.eval_shape(lambda: reached.extend(_value_and_gradient(loss_of, read(sources, values))[2][1]))
    return any(reached)


def _along(
    jaxpr: core.Jaxpr, path: list[core.JaxprEqn], values: dict, loss: Any, params: list, hook_name: str
) -> tuple[dict, Gradient]:
    names: list[core.Var] = []

    def loss_of(weights: list[jax.Array]) -> tuple[jax.Array, list[Any]]:
        known = values | dict(zip(params, weights, strict=True))
        computed = run(jaxpr, path, known)
        names.extend(computed)
        return read([loss], known | computed)[0], list(computed.values())

    _, computed, gradient = differentiate(loss_of, [values[param] for param in params], hook_name)
    return dict(zip(names, computed, strict=True)), gradient
