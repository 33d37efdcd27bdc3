"""PyTorch's optimizers as Optax factories, with PyTorch's arguments, defaults and arithmetic.

Optax's namesakes differ in more than defaults: in where epsilon goes, in whether weight decay is coupled,
and in what AMSGrad takes the maximum of.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jflaxit.errors import ConfigError

Buffers = dict[str, jax.Array]
#: (gradient, its buffers, the number of this update) -> the direction. It updates the buffers in place.
Direction = Callable[[jax.Array, Buffers, jax.Array], jax.Array]


def _rule(
    direction: Direction,
    buffers: dict[str, float],
    learning_rate: Any,
    weight_decay: float,
    maximize: bool,
    decoupled: bool = False,
) -> optax.GradientTransformation:
    _require(weight_decay=weight_decay)

    def init(params: Any) -> Any:
        filled = {
            k: {b: jnp.full_like(_as_real(p), fill) for b, fill in buffers.items()} for k, p in params.items()
        }
        # Each parameter counts its own updates, since the loss may reach it only later.
        return {"count": {name: jnp.zeros((), jnp.int32) for name in params}, "buffers": filled}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = {name: earlier + 1 for name, earlier in state["count"].items()}
        kept = {name: dict(held) for name, held in state["buffers"].items()}
        updates = {}
        for name, grad in grads.items():
            grad = -grad if maximize else grad
            if weight_decay and not decoupled:
                grad = grad + weight_decay * params[name]
            step = direction(_as_real(grad), kept[name], count[name])
            step = jax.lax.complex(step[0], step[1]) if jnp.iscomplexobj(grad) else step
            if weight_decay and decoupled:
                step = step + weight_decay * params[name]
            updates[name] = -learning_rate * step
        return updates, {"count": count, "buffers": kept}

    return optax.GradientTransformation(init, update)


def _as_real(array: jax.Array) -> jax.Array:
    """The two parts of a complex weight have moments of their own."""
    return jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array


def _require(below: float = math.inf, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < below:
            limit = "" if below == math.inf else f" and below {below}"
            raise ConfigError(f"{name} must be at least 0{limit}, got {value!r}.")


def _blend(average: jax.Array, value: jax.Array, decay: float) -> jax.Array:
    return decay * average + (1 - decay) * value


def one_minus_power(base: float, exponent: jax.Array) -> Any:
    # In float32, 1 - 0.999**n keeps only four digits.
    return -jnp.expm1(exponent * math.log(base)) if base else 1.0


def sgd(
    learning_rate: Any,
    momentum: float = 0,
    dampening: float = 0,
    weight_decay: float = 0,
    nesterov: bool = False,
    maximize: bool = False,
) -> optax.GradientTransformation:
    _require(momentum=momentum)
    if nesterov and (not momentum or dampening):
        raise ConfigError("nesterov=True needs a momentum above 0 and no dampening.")

    def direction(grad: jax.Array, held: Buffers, count: jax.Array) -> jax.Array:
        if not momentum:
            return grad
        damped = jnp.where(count == 1, 1.0, 1 - dampening) * grad if dampening else grad
        held["velocity"] = momentum * held["velocity"] + damped
        return grad + momentum * held["velocity"] if nesterov else held["velocity"]

    return _rule(direction, {"velocity": 0} if momentum else {}, learning_rate, weight_decay, maximize)


def adam(
    learning_rate: Any,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    amsgrad: bool = False,
    maximize: bool = False,
    decoupled_weight_decay: bool = False,
) -> optax.GradientTransformation:
    _require(eps=eps)
    _require(1, **{"betas[0]": betas[0], "betas[1]": betas[1]})

    def direction(grad: jax.Array, held: Buffers, count: jax.Array) -> jax.Array:
        held["mean"] = _blend(held["mean"], grad, betas[0])
        held["square"] = square = _blend(held["square"], grad * grad, betas[1])
        if amsgrad:
            held["peak"] = square = jnp.maximum(held["peak"], square)
        spread = jnp.sqrt(square) * one_minus_power(betas[1], count) ** -0.5 + eps
        return held["mean"] * (1 / one_minus_power(betas[0], count)) / spread

    buffers = dict.fromkeys(["mean", "square"] + ["peak"] * bool(amsgrad), 0.0)
    return _rule(direction, buffers, learning_rate, weight_decay, maximize, decoupled_weight_decay)


def adamw(
    learning_rate: Any,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
    amsgrad: bool = False,
    maximize: bool = False,
) -> optax.GradientTransformation:
    return adam(learning_rate, betas, eps, weight_decay, amsgrad, maximize, decoupled_weight_decay=True)


def rmsprop(
    learning_rate: Any,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0,
    momentum: float = 0,
    centered: bool = False,
    maximize: bool = False,
) -> optax.GradientTransformation:
    _require(alpha=alpha, eps=eps, momentum=momentum)

    def direction(grad: jax.Array, held: Buffers, count: jax.Array) -> jax.Array:
        held["square"] = variance = _blend(held["square"], grad * grad, alpha)
        if centered:
            held["mean"] = _blend(held["mean"], grad, alpha)
            variance = jnp.maximum(variance - held["mean"] ** 2, 0)
        step = grad / (jnp.sqrt(variance) + eps)
        if momentum:
            held["velocity"] = step = momentum * held["velocity"] + step
        return step

    buffers = dict.fromkeys(["square"] + ["mean"] * bool(centered) + ["velocity"] * bool(momentum), 0.0)
    return _rule(direction, buffers, learning_rate, weight_decay, maximize)


def adagrad(
    learning_rate: Any,
    weight_decay: float = 0,
    initial_accumulator_value: float = 0,
    eps: float = 1e-10,
    maximize: bool = False,
) -> optax.GradientTransformation:
    _require(initial_accumulator_value=initial_accumulator_value, eps=eps)

    def direction(grad: jax.Array, held: Buffers, count: jax.Array) -> jax.Array:
        held["sum"] = held["sum"] + grad * grad
        return grad / (jnp.sqrt(held["sum"]) + eps)

    return _rule(direction, {"sum": initial_accumulator_value}, learning_rate, weight_decay, maximize)


PYTORCH_RULES: dict[str, Callable[..., optax.GradientTransformation]] = {
    "SGD": sgd,
    "Adam": adam,
    "AdamW": adamw,
    "RMSprop": rmsprop,
    "Adagrad": adagrad,
}
