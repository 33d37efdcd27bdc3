"""Plain Flax networks and losses, the same for jflaxit and the bare loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.race import layers
from benchmarks.race.data import initial_weights
from benchmarks.race.workloads import Workload


class Residual(nnx.Module):
    def __init__(self, layer: layers.Residual, rngs: nnx.Rngs) -> None:
        self.body = build(layer.body, rngs)
        self.shortcut = build(layer.shortcut, rngs) if layer.shortcut else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


def _initialize(key: jax.Array, shape: Any, dtype: Any = None) -> jax.Array:
    return jax.device_put(initial_weights(shape))


def _layer(layer: layers.Layer, rngs: nnx.Rngs) -> Callable:
    match layer:
        case layers.Dense(inputs, outputs):
            return nnx.Linear(inputs, outputs, kernel_init=_initialize, rngs=rngs)
        case layers.Conv(inputs, outputs, kernel, stride):
            grouped = partial(nnx.Conv, feature_group_count=layer.groups)
            kind: Callable = nnx.ConvTranspose if layer.transposed else grouped
            strides, padding = (stride,) * len(kernel), "SAME" if layer.padded else "VALID"
            options = {"padding": padding, "use_bias": layer.bias, "kernel_init": _initialize}
            return kind(inputs, outputs, kernel, strides, **options, rngs=rngs)
        case layers.Embed(tokens, outputs):
            return nnx.Embed(tokens, outputs, embedding_init=_initialize, rngs=rngs)
        case layers.BatchNorm(features):
            return nnx.BatchNorm(features, momentum=0.9, rngs=rngs)
        case layers.Relu(leak):
            return partial(nnx.leaky_relu, negative_slope=leak) if leak else nnx.relu
        case layers.MaxPool():
            return partial(nnx.max_pool, window_shape=(2, 2), strides=(2, 2))
        case layers.MeanOverImage():
            return lambda x: x.mean((1, 2))
        case layers.MaxOverSequence():
            return lambda x: x.max(1)
        case layers.Flatten():
            return lambda x: x.reshape(len(x), -1)
        case layers.Residual():
            return Residual(layer, rngs)


def build(network: layers.Network, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(*(_layer(layer, rngs) for layer in network))


def build_all(workload: Workload) -> list[nnx.Module]:
    rngs = nnx.Rngs(0)
    return [build(network, rngs) for network in workload.networks]


def loss_of(task: str, output: jax.Array, inputs: jax.Array, labels: jax.Array) -> jax.Array:
    if task == "classify":
        return optax.softmax_cross_entropy_with_integer_labels(output, labels).mean()
    return optax.squared_error(output, inputs).mean()


def metrics_of(task: str, output: jax.Array, inputs: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    accuracy = {"accuracy": (output.argmax(-1) == labels).mean()} if task == "classify" else {}
    return {"loss": loss_of(task, output, inputs, labels), **accuracy}
