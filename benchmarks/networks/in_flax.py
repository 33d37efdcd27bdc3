"""Each network in plain Flax, with the shape of a batch. Two axes are tokens, unless it is the table."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx import Sequential

TOKENS, CLASSES = 5000, 10


def _pool(rank: int) -> Callable:
    return partial(nnx.max_pool, window_shape=(2,) * rank, strides=(2,) * rank)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(len(x), -1)


def _mean_then_classes(width: int, rngs: nnx.Rngs) -> nnx.Module:
    return Sequential(lambda x: x.mean(range(1, x.ndim - 1)), nnx.Linear(width, CLASSES, rngs=rngs))


class Residual(nnx.Module):
    def __init__(self, *layers: Callable) -> None:
        self.body = Sequential(*layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.body(x)


class UNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first, self.inner, self.last = (
            Sequential(nnx.Conv(i, o, (3, 3), rngs=rngs), nnx.GroupNorm(o, 8, rngs=rngs), nnx.silu)
            for i, o in ((3, 32), (32, 64), (96, 32))
        )
        self.head = _mean_then_classes(32, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.first(x)
        inner = jax.image.resize(self.inner(nnx.avg_pool(x, (2, 2), (2, 2))), (*x.shape[:3], 64), "nearest")
        return self.head(self.last(jnp.concatenate([x, inner], -1)))


def table(rngs: nnx.Rngs) -> nnx.Module:
    hidden = (
        Sequential(nnx.Linear(i, 64, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs)) for i in (30, 64)
    )
    return Sequential(*hidden, nnx.Linear(64, CLASSES, rngs=rngs))


def lenet(rngs: nnx.Rngs) -> nnx.Module:
    stages = (
        Sequential(nnx.Conv(i, o, (5, 5), padding="VALID", rngs=rngs), nnx.relu, _pool(2))
        for i, o in ((1, 6), (6, 16))
    )
    return Sequential(
        *stages, _flat, nnx.Linear(400, 120, rngs=rngs), nnx.relu, nnx.Linear(120, CLASSES, rngs=rngs)
    )


def _normalized(inputs: int, outputs: int, size: int, rngs: nnx.Rngs, groups: int = 1) -> nnx.Module:
    conv = nnx.Conv(inputs, outputs, (size, size), use_bias=False, feature_group_count=groups, rngs=rngs)
    return Sequential(conv, nnx.BatchNorm(outputs, rngs=rngs))


def vgg(rngs: nnx.Rngs) -> nnx.Module:
    stages = (
        Sequential(_normalized(i, o, 3, rngs), nnx.relu, _normalized(o, o, 3, rngs), nnx.relu, _pool(2))
        for i, o in ((3, 32), (32, 64), (64, 128))
    )
    return Sequential(*stages, _flat, nnx.Linear(2048, CLASSES, rngs=rngs))


def mobilenet(rngs: nnx.Rngs) -> nnx.Module:
    blocks = (
        Residual(
            *(_normalized(24, 144, 1, rngs), nnx.relu6),
            *(_normalized(144, 144, 3, rngs, groups=144), nnx.relu6),
            _normalized(144, 24, 1, rngs),
        )
        for _ in range(2)
    )
    return Sequential(_normalized(3, 24, 3, rngs), _pool(2), *blocks, _mean_then_classes(24, rngs))


def volumes(rngs: nnx.Rngs) -> nnx.Module:
    first, second = (nnx.Conv(i, o, (3, 3, 3), rngs=rngs) for i, o in ((1, 16), (16, 32)))
    return Sequential(first, nnx.relu, _pool(3), second, nnx.relu, _mean_then_classes(32, rngs))


def dilated(rngs: nnx.Rngs) -> nnx.Module:
    layers = (Sequential(nnx.Conv(64, 64, (3,), kernel_dilation=2**n, rngs=rngs), nnx.relu) for n in range(4))
    return Sequential(*layers, _mean_then_classes(64, rngs))


def recurrent(cell: Callable, rngs: nnx.Rngs) -> nnx.Module:
    steps = nnx.RNN(cell(64, 128, rngs=rngs), rngs=rngs)
    return Sequential(nnx.Embed(TOKENS, 64, rngs=rngs), steps, _mean_then_classes(128, rngs))


def transformer(rngs: nnx.Rngs) -> nnx.Module:
    def block() -> nnx.Module:
        attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        wide = nnx.Linear(128, 512, rngs=rngs), nnx.gelu, nnx.Linear(512, 128, rngs=rngs)
        return Sequential(*(Residual(nnx.LayerNorm(128, rngs=rngs), *part) for part in ([attention], wide)))

    return Sequential(nnx.Embed(TOKENS, 128, rngs=rngs), block(), block(), _mean_then_classes(128, rngs))


NETWORKS = {
    "table": (table, (32, 30)),
    "lenet": (lenet, (64, 32, 32, 1)),
    "vgg": (vgg, (64, 32, 32, 3)),
    "mobilenet": (mobilenet, (32, 32, 32, 3)),
    "unet": (UNet, (16, 32, 32, 3)),
    "volumes": (volumes, (8, 16, 32, 32, 1)),
    "dilated": (dilated, (32, 256, 64)),
    "gru": (partial(recurrent, nnx.GRUCell), (64, 64)),
    "lstm": (partial(recurrent, nnx.OptimizedLSTMCell), (64, 64)),
    "transformer": (transformer, (32, 64)),
}
