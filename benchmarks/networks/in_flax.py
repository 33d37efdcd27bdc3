"""Each network in plain Flax, with the shape of a batch."""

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


class Apply(nnx.Module):
    """`function` of the input and some layers."""

    def __init__(self, function: Callable, *layers: Callable) -> None:
        self.function, self.layers = function, nnx.List(layers)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.function(x, *self.layers)


def _residual(*layers: Callable) -> nnx.Module:
    return Apply(lambda x, body: x + body(x), Sequential(*layers))


def unet(rngs: nnx.Rngs) -> nnx.Module:
    def forward(x: jax.Array, first: Callable, inner: Callable, last: Callable) -> jax.Array:
        x = first(x)
        up = jax.image.resize(inner(nnx.avg_pool(x, (2, 2), (2, 2))), (*x.shape[:3], 64), "nearest")
        return last(jnp.concatenate([x, up], -1))

    stages = (
        Sequential(nnx.Conv(i, o, (3, 3), rngs=rngs), nnx.GroupNorm(o, 8, rngs=rngs), nnx.silu)
        for i, o in ((3, 32), (32, 64), (96, 32))
    )
    return Sequential(Apply(forward, *stages), _mean_then_classes(32, rngs))


def mlp(inputs: int, width: int, rngs: nnx.Rngs) -> nnx.Module:
    hidden = (
        Sequential(nnx.Linear(i, width, rngs=rngs), nnx.relu, nnx.Dropout(0.1, rngs=rngs))
        for i in (inputs, width)
    )
    return Sequential(*hidden, nnx.Linear(width, CLASSES, rngs=rngs))


def lenet(colours: int, rngs: nnx.Rngs) -> nnx.Module:
    stages = (
        Sequential(nnx.Conv(i, o, (5, 5), padding="VALID", rngs=rngs), nnx.relu, _pool(2))
        for i, o in ((colours, 6), (6, 16))
    )
    return Sequential(
        *stages, _flat, nnx.Linear(400, 120, rngs=rngs), nnx.relu, nnx.Linear(120, CLASSES, rngs=rngs)
    )


def _normalized(
    inputs: int, outputs: int, size: int, rngs: nnx.Rngs, groups: int = 1, stride: int = 1
) -> nnx.Module:
    options = {"padding": size // 2, "use_bias": False, "feature_group_count": groups}
    conv = nnx.Conv(inputs, outputs, (size, size), stride, **options, rngs=rngs)
    return Sequential(conv, nnx.BatchNorm(outputs, rngs=rngs))


def vgg(rngs: nnx.Rngs) -> nnx.Module:
    stages = (
        Sequential(_normalized(i, o, 3, rngs), nnx.relu, _normalized(o, o, 3, rngs), nnx.relu, _pool(2))
        for i, o in ((3, 32), (32, 64), (64, 128))
    )
    return Sequential(*stages, _flat, nnx.Linear(2048, CLASSES, rngs=rngs))


def mobilenet(rngs: nnx.Rngs) -> nnx.Module:
    blocks = (
        _residual(
            *(_normalized(24, 144, 1, rngs), nnx.relu6),
            *(_normalized(144, 144, 3, rngs, groups=144), nnx.relu6),
            _normalized(144, 24, 1, rngs),
        )
        for _ in range(2)
    )
    return Sequential(_normalized(3, 24, 3, rngs), _pool(2), *blocks, _mean_then_classes(24, rngs))


def resnet(rngs: nnx.Rngs) -> nnx.Module:
    def block(i: int, o: int) -> nnx.Module:
        body = Sequential(_normalized(i, o, 3, rngs, stride=o // i), nnx.relu, _normalized(o, o, 3, rngs))
        around = _normalized(i, o, 1, rngs, stride=2) if o > i else nnx.identity
        return Apply(lambda x, body, around: nnx.relu(body(x) + around(x)), body, around)

    pool = partial(nnx.max_pool, window_shape=(3, 3), strides=(2, 2), padding=[(1, 1)] * 2)
    blocks = (block(i, o) for i, o in ((64, 64), (64, 128), (128, 256), (256, 512)))
    stem = _normalized(3, 64, 7, rngs, stride=2)
    return Sequential(stem, nnx.relu, pool, *blocks, _mean_then_classes(512, rngs))


def efficientnet(rngs: nnx.Rngs) -> nnx.Module:
    gate = Sequential(nnx.Linear(96, 24, rngs=rngs), nnx.silu, nnx.Linear(24, 96, rngs=rngs), nnx.sigmoid)
    return Sequential(
        *(_normalized(3, 32, 3, rngs), nnx.silu, _normalized(32, 96, 1, rngs), nnx.silu),
        *(_normalized(96, 96, 5, rngs, groups=96, stride=2), nnx.silu),
        Apply(lambda x, gate: x * gate(x.mean((1, 2), keepdims=True)), gate),
        *(_normalized(96, 40, 1, rngs), _mean_then_classes(40, rngs)),
    )


def _wide(width: int, rngs: nnx.Rngs) -> nnx.Module:
    up, down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
    return Sequential(nnx.LayerNorm(width, rngs=rngs), up, nnx.gelu, down)


def convnext(rngs: nnx.Rngs) -> nnx.Module:
    spatial = partial(nnx.Conv, 64, 64, (7, 7), feature_group_count=64, rngs=rngs)
    blocks = (_residual(spatial(), _wide(64, rngs)) for _ in range(2))
    return Sequential(nnx.Conv(3, 64, (2, 2), 2, rngs=rngs), *blocks, _mean_then_classes(64, rngs))


def convmixer(rngs: nnx.Rngs) -> nnx.Module:
    def activated(layer: nnx.Module) -> nnx.Module:
        return Sequential(layer, nnx.gelu, nnx.BatchNorm(128, rngs=rngs))

    def block() -> nnx.Module:
        spatial = nnx.Conv(128, 128, (9, 9), feature_group_count=128, rngs=rngs)
        return Sequential(_residual(activated(spatial)), activated(nnx.Conv(128, 128, (1, 1), rngs=rngs)))

    stem = activated(nnx.Conv(3, 128, (2, 2), 2, rngs=rngs))
    return Sequential(stem, block(), block(), _mean_then_classes(128, rngs))


def decoder(rngs: nnx.Rngs) -> nnx.Module:
    def doubled(x: jax.Array) -> jax.Array:
        return jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]), "bilinear")

    stages = (Sequential(doubled, nnx.Conv(i, i // 2, (3, 3), rngs=rngs), nnx.relu) for i in (64, 32))
    return Sequential(nnx.Conv(3, 64, (4, 4), 4, rngs=rngs), *stages, _mean_then_classes(16, rngs))


def densenet(rngs: nnx.Rngs) -> nnx.Module:
    def grown(width: int) -> nnx.Module:
        new = Sequential(nnx.BatchNorm(width, rngs=rngs), nnx.relu, nnx.Conv(width, 12, (3, 3), rngs=rngs))
        return Apply(lambda x, new: jnp.concatenate([x, new(x)], -1), new)

    stem = nnx.Conv(3, 24, (3, 3), rngs=rngs)
    return Sequential(stem, *map(grown, (24, 36, 48)), _mean_then_classes(60, rngs))


def volumes(rngs: nnx.Rngs) -> nnx.Module:
    first, second = (nnx.Conv(i, o, (3, 3, 3), rngs=rngs) for i, o in ((1, 16), (16, 32)))
    return Sequential(first, nnx.relu, _pool(3), second, nnx.relu, _mean_then_classes(32, rngs))


def dilated(rngs: nnx.Rngs) -> nnx.Module:
    layers = (Sequential(nnx.Conv(64, 64, (3,), kernel_dilation=2**n, rngs=rngs), nnx.relu) for n in range(4))
    return Sequential(*layers, _mean_then_classes(64, rngs))


def recurrent(cell: Callable, rngs: nnx.Rngs) -> nnx.Module:
    steps = nnx.RNN(cell(64, 128, rngs=rngs), rngs=rngs)
    return Sequential(nnx.Embed(TOKENS, 64, rngs=rngs), steps, _mean_then_classes(128, rngs))


def bilstm(rngs: nnx.Rngs) -> nnx.Module:
    both = (nnx.RNN(nnx.LSTMCell(100, 128, rngs=rngs), rngs=rngs) for _ in range(2))
    steps = nnx.Bidirectional(*both, rngs=rngs)
    return Sequential(nnx.Embed(TOKENS, 100, rngs=rngs), steps, _mean_then_classes(256, rngs))


def transformer(rngs: nnx.Rngs) -> nnx.Module:
    def block() -> nnx.Module:
        attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        return Sequential(_residual(nnx.LayerNorm(128, rngs=rngs), attention), _residual(_wide(128, rngs)))

    return Sequential(nnx.Embed(TOKENS, 128, rngs=rngs), block(), block(), _mean_then_classes(128, rngs))


NETWORKS = {
    "table": (partial(mlp, 30, 64), (32, 30)),
    "wide": (partial(mlp, 784, 1024), (32, 784)),
    "lenet": (partial(lenet, 1), (64, 32, 32, 1)),
    "colour-lenet": (partial(lenet, 3), (128, 32, 32, 3)),
    "vgg": (vgg, (64, 32, 32, 3)),
    "mobilenet": (mobilenet, (32, 32, 32, 3)),
    "resnet": (resnet, (16, 64, 64, 3)),
    "efficientnet": (efficientnet, (32, 32, 32, 3)),
    "convnext": (convnext, (32, 32, 32, 3)),
    "convmixer": (convmixer, (16, 32, 32, 3)),
    "decoder": (decoder, (4, 128, 128, 3)),
    "densenet": (densenet, (32, 32, 32, 3)),
    "unet": (unet, (16, 32, 32, 3)),
    "volumes": (volumes, (8, 16, 32, 32, 1)),
    "dilated": (dilated, (32, 256, 64)),
    "gru": (partial(recurrent, nnx.GRUCell), (64, 64)),
    "lstm": (partial(recurrent, nnx.OptimizedLSTMCell), (64, 64)),
    "bilstm": (bilstm, (32, 50)),
    "transformer": (transformer, (32, 64)),
    "long-transformer": (transformer, (8, 256)),
}
TEXTS = ("gru", "lstm", "bilstm", "transformer", "long-transformer")
