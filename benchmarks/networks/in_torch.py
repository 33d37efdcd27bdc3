"""The networks of `in_flax`, in PyTorch's own layers. Images have their channels first."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import Sequential, functional

from benchmarks.networks.in_flax import CLASSES, TOKENS

relu = partial(nn.ReLU, inplace=True)


class Apply(nn.Module):
    """`function` of the input and some layers."""

    def __init__(self, function: Callable, *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x, *self.layers)


def _mean_then_classes(width: int, axes: tuple[int, ...]) -> nn.Module:
    return Sequential(Apply(lambda x: x.mean(axes)), nn.Linear(width, CLASSES))


def unet() -> nn.Module:
    def forward(x: torch.Tensor, first: nn.Module, inner: nn.Module, last: nn.Module) -> torch.Tensor:
        x = first(x)
        return last(
            torch.cat([x, functional.interpolate(inner(functional.avg_pool2d(x, 2)), x.shape[2:])], 1)
        )

    stages = (
        Sequential(nn.Conv2d(i, o, 3, padding=1), nn.GroupNorm(8, o), nn.SiLU())
        for i, o in ((3, 32), (32, 64), (96, 32))
    )
    return Sequential(Apply(forward, *stages), _mean_then_classes(32, (2, 3)))


def mlp(inputs: int, width: int) -> nn.Module:
    hidden = (Sequential(nn.Linear(i, width), relu(), nn.Dropout(0.1)) for i in (inputs, width))
    return Sequential(*hidden, nn.Linear(width, CLASSES))


def lenet(colours: int) -> nn.Module:
    stages = (Sequential(nn.Conv2d(i, o, 5), relu(), nn.MaxPool2d(2)) for i, o in ((colours, 6), (6, 16)))
    return Sequential(*stages, nn.Flatten(), nn.Linear(400, 120), relu(), nn.Linear(120, CLASSES))


def _normalized(inputs: int, outputs: int, size: int, groups: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    return Sequential(conv, nn.BatchNorm2d(outputs))


def vgg() -> nn.Module:
    stages = (
        Sequential(_normalized(i, o, 3), relu(), _normalized(o, o, 3), relu(), nn.MaxPool2d(2))
        for i, o in ((3, 32), (32, 64), (64, 128))
    )
    return Sequential(*stages, nn.Flatten(), nn.Linear(2048, CLASSES))


def mobilenet() -> nn.Module:
    def block() -> nn.Module:
        wide = _normalized(24, 144, 1), nn.ReLU6(True), _normalized(144, 144, 3, groups=144), nn.ReLU6(True)
        return Apply(lambda x, body: x + body(x), Sequential(*wide, _normalized(144, 24, 1)))

    return Sequential(
        _normalized(3, 24, 3), nn.MaxPool2d(2), block(), block(), _mean_then_classes(24, (2, 3))
    )


def resnet() -> nn.Module:
    def block(i: int, o: int) -> nn.Module:
        body = Sequential(_normalized(i, o, 3, stride=o // i), relu(), _normalized(o, o, 3))
        around = _normalized(i, o, 1, stride=2) if o > i else nn.Identity()
        return Apply(lambda x, body, around: (body(x) + around(x)).relu_(), body, around)

    blocks = (block(i, o) for i, o in ((64, 64), (64, 128), (128, 256), (256, 512)))
    stem = _normalized(3, 64, 7, stride=2)
    return Sequential(stem, relu(), nn.MaxPool2d(3, 2, 1), *blocks, _mean_then_classes(512, (2, 3)))


def efficientnet() -> nn.Module:
    gate = Sequential(nn.Linear(96, 24), nn.SiLU(), nn.Linear(24, 96), nn.Sigmoid())
    return Sequential(
        *(_normalized(3, 32, 3), nn.SiLU(), _normalized(32, 96, 1), nn.SiLU()),
        *(_normalized(96, 96, 5, groups=96, stride=2), nn.SiLU()),
        Apply(lambda x, gate: x * gate(x.mean((2, 3)))[..., None, None], gate),
        *(_normalized(96, 40, 1), _mean_then_classes(40, (2, 3))),
    )


def convnext() -> nn.Module:
    def block() -> nn.Module:
        wide = Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        spatial = nn.Conv2d(64, 64, 7, padding=3, groups=64)
        return Apply(lambda x, spatial, wide: x + wide(spatial(x).movedim(1, 3)).movedim(3, 1), spatial, wide)

    return Sequential(nn.Conv2d(3, 64, 2, 2), block(), block(), _mean_then_classes(64, (2, 3)))


def convmixer() -> nn.Module:
    def activated(layer: nn.Module) -> nn.Module:
        return Sequential(layer, nn.GELU(), nn.BatchNorm2d(128))

    def block() -> nn.Module:
        spatial = activated(nn.Conv2d(128, 128, 9, padding=4, groups=128))
        return Sequential(Apply(lambda x, body: x + body(x), spatial), activated(nn.Conv2d(128, 128, 1)))

    return Sequential(activated(nn.Conv2d(3, 128, 2, 2)), block(), block(), _mean_then_classes(128, (2, 3)))


def decoder() -> nn.Module:
    doubled = nn.Upsample(scale_factor=2, mode="bilinear")
    stages = (Sequential(doubled, nn.Conv2d(i, i // 2, 3, padding=1), relu()) for i in (64, 32))
    return Sequential(nn.Conv2d(3, 64, 4, 4), *stages, _mean_then_classes(16, (2, 3)))


def densenet() -> nn.Module:
    def grown(width: int) -> nn.Module:
        new = Sequential(nn.BatchNorm2d(width), relu(), nn.Conv2d(width, 12, 3, padding=1))
        return Apply(lambda x, new: torch.cat([x, new(x)], 1), new)

    stem = nn.Conv2d(3, 24, 3, padding=1)
    return Sequential(stem, *map(grown, (24, 36, 48)), _mean_then_classes(60, (2, 3)))


def volumes() -> nn.Module:
    first, second = (nn.Conv3d(i, o, 3, padding=1) for i, o in ((1, 16), (16, 32)))
    return Sequential(first, relu(), nn.MaxPool3d(2), second, relu(), _mean_then_classes(32, (2, 3, 4)))


def dilated() -> nn.Module:
    layers = (Sequential(nn.Conv1d(64, 64, 3, padding=2**n, dilation=2**n), relu()) for n in range(4))
    return Sequential(*layers, _mean_then_classes(64, (2,)))


def recurrent(kind: Callable, inputs: int = 64, directions: int = 1) -> nn.Module:
    layer = kind(inputs, 128, batch_first=True, bidirectional=directions == 2)
    steps = Apply(lambda x, layer: layer(x)[0], layer)
    return Sequential(nn.Embedding(TOKENS, inputs), steps, _mean_then_classes(128 * directions, (1,)))


def transformer() -> nn.Module:
    block = partial(nn.TransformerEncoderLayer, 128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
    return Sequential(nn.Embedding(TOKENS, 128), block(), block(), _mean_then_classes(128, (1,)))


NETWORKS = {
    **{each.__name__: each for each in (vgg, mobilenet, resnet, efficientnet, convnext, densenet, unet)},
    **{each.__name__: each for each in (convmixer, decoder, volumes, dilated, transformer)},
    "long-transformer": transformer,
    "table": partial(mlp, 30, 64),
    "wide": partial(mlp, 784, 1024),
    "lenet": partial(lenet, 1),
    "colour-lenet": partial(lenet, 3),
    "gru": partial(recurrent, nn.GRU),
    "lstm": partial(recurrent, nn.LSTM),
    "bilstm": partial(recurrent, nn.LSTM, 100, 2),
}
