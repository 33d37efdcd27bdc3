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


def table() -> nn.Module:
    hidden = (Sequential(nn.Linear(i, 64), relu(), nn.Dropout(0.1)) for i in (30, 64))
    return Sequential(*hidden, nn.Linear(64, CLASSES))


def lenet() -> nn.Module:
    stages = (Sequential(nn.Conv2d(i, o, 5), relu(), nn.MaxPool2d(2)) for i, o in ((1, 6), (6, 16)))
    return Sequential(*stages, nn.Flatten(), nn.Linear(400, 120), relu(), nn.Linear(120, CLASSES))


def _normalized(inputs: int, outputs: int, size: int, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups, bias=False)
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


def volumes() -> nn.Module:
    first, second = (nn.Conv3d(i, o, 3, padding=1) for i, o in ((1, 16), (16, 32)))
    return Sequential(first, relu(), nn.MaxPool3d(2), second, relu(), _mean_then_classes(32, (2, 3, 4)))


def dilated() -> nn.Module:
    layers = (Sequential(nn.Conv1d(64, 64, 3, padding=2**n, dilation=2**n), relu()) for n in range(4))
    return Sequential(*layers, _mean_then_classes(64, (2,)))


def recurrent(kind: Callable) -> nn.Module:
    steps = Apply(lambda x, layer: layer(x)[0], kind(64, 128, batch_first=True))
    return Sequential(nn.Embedding(TOKENS, 64), steps, _mean_then_classes(128, (1,)))


def transformer() -> nn.Module:
    block = partial(nn.TransformerEncoderLayer, 128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
    return Sequential(nn.Embedding(TOKENS, 128), block(), block(), _mean_then_classes(128, (1,)))


NETWORKS = {
    **{each.__name__: each for each in (table, lenet, vgg, mobilenet, unet, volumes, dilated, transformer)},
    "gru": partial(recurrent, nn.GRU),
    "lstm": partial(recurrent, nn.LSTM),
}
