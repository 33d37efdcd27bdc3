"""Inception-v3 (Szegedy et al. 2016), with the layer names of its published ImageNet weights."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jflaxit.errors import ConfigError
from jflaxit.models.torch_weights import hub_weights, load_torch_weights

_REPOSITORY = "timm/inception_v3.tv_in1k"
_ROW, _COLUMN = (1, 7), (7, 1)


class _Unit(nnx.Module):
    """Convolution, batch normalisation and ReLU. With a stride there is never padding."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        window: int | tuple[int, int] = 1,
        stride: int = 1,
        padded: bool = True,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        size = (window, window) if isinstance(window, int) else window
        padding = "SAME" if padded and stride == 1 else "VALID"
        self.conv = nnx.Conv(inputs, outputs, size, stride, padding=padding, use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(outputs, epsilon=1e-3, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array, averaged: bool = False) -> jax.Array:
        x = self.conv(x)
        if averaged:
            # The paper averages before this 1x1 convolution. They commute, and now channels are fewer.
            x = nnx.avg_pool(x, (3, 3), padding="SAME")
        return nnx.relu(self.bn(x))


def _halve(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (3, 3), (2, 2))


class _Mixed(nnx.Module):
    """Chains of units side by side, and a pooled branch.

    Args:
        branches: For each branch, the (channels, window) of its units. Several windows in a list stand for
            units side by side, at the end of a branch.
        pooled: The channels of the averaged branch. None makes a block that halves the image instead: each
            branch ends with a stride, and the input is max-pooled beside them.
    """

    def __init__(self, inputs: int, branches: dict[str, Sequence[tuple]], pooled: int | None, rngs: nnx.Rngs):
        plan = []
        for branch, units in branches.items():
            width, stages = inputs, []
            for index, (channels, window) in enumerate(units, 1):
                name = f"branch{branch}_{index}" if len(units) > 1 else f"branch{branch}"
                windows = (
                    {f"{name}a": window[0], f"{name}b": window[1]}
                    if isinstance(window, list)
                    else {name: window}
                )
                stride = 2 if pooled is None and index == len(units) else 1
                for attribute, size in windows.items():
                    setattr(self, attribute, _Unit(width, channels, size, stride, rngs=rngs))
                width = channels
                stages.append(tuple(windows))
            plan.append(tuple(stages))
        self.plan = tuple(plan)
        self.branch_pool = _Unit(inputs, pooled, rngs=rngs) if pooled else None

    def __call__(self, x: jax.Array) -> jax.Array:
        results = []
        for stages in self.plan:
            outputs = [x]
            for names in stages:
                outputs = [getattr(self, name)(outputs[0]) for name in names]
            results += outputs
        results.append(_halve(x) if self.branch_pool is None else self.branch_pool(x, averaged=True))
        return jnp.concatenate(results, axis=-1)


def _block_35(inputs: int, pooled: int, rngs: nnx.Rngs) -> _Mixed:
    branches: dict[str, Sequence[tuple]] = {
        "1x1": [(64, 1)],
        "5x5": [(48, 1), (64, 5)],
        "3x3dbl": [(64, 1), (96, 3), (96, 3)],
    }
    return _Mixed(inputs, branches, pooled, rngs)


def _block_17(width: int, rngs: nnx.Rngs) -> _Mixed:
    branches: dict[str, Sequence[tuple]] = {
        "1x1": [(192, 1)],
        "7x7": [(width, 1), (width, _ROW), (192, _COLUMN)],
        "7x7dbl": [(width, 1), (width, _COLUMN), (width, _ROW), (width, _COLUMN), (192, _ROW)],
    }
    return _Mixed(768, branches, 192, rngs)


def _block_8(inputs: int, rngs: nnx.Rngs) -> _Mixed:
    fork = (384, [(1, 3), (3, 1)])
    return _Mixed(
        inputs, {"1x1": [(320, 1)], "3x3": [(384, 1), fork], "3x3dbl": [(448, 1), (384, 3), fork]}, 192, rngs
    )


class InceptionV3(nnx.Module):
    """Takes RGB images in [-1, 1], channels-last and 299 by 299, and returns class scores."""

    FEATURE_DIMS = (64, 192, 768, 2048)

    def __init__(self, num_classes: int = 1000, *, rngs: nnx.Rngs) -> None:
        self.Conv2d_1a_3x3 = _Unit(3, 32, 3, stride=2, rngs=rngs)
        self.Conv2d_2a_3x3 = _Unit(32, 32, 3, padded=False, rngs=rngs)
        self.Conv2d_2b_3x3 = _Unit(32, 64, 3, rngs=rngs)
        self.Conv2d_3b_1x1 = _Unit(64, 80, rngs=rngs)
        self.Conv2d_4a_3x3 = _Unit(80, 192, 3, padded=False, rngs=rngs)
        self.Mixed_5b = _block_35(192, 32, rngs)
        self.Mixed_5c = _block_35(256, 64, rngs)
        self.Mixed_5d = _block_35(288, 64, rngs)
        self.Mixed_6a = _Mixed(288, {"3x3": [(384, 3)], "3x3dbl": [(64, 1), (96, 3), (96, 3)]}, None, rngs)
        self.Mixed_6b = _block_17(128, rngs)
        self.Mixed_6c = _block_17(160, rngs)
        self.Mixed_6d = _block_17(160, rngs)
        self.Mixed_6e = _block_17(192, rngs)
        factored = [(192, 1), (192, _ROW), (192, _COLUMN), (192, 3)]
        self.Mixed_7a = _Mixed(768, {"3x3": [(192, 1), (320, 3)], "7x7x3": factored}, None, rngs)
        self.Mixed_7b = _block_8(1280, rngs)
        self.Mixed_7c = _block_8(2048, rngs)
        self.fc = nnx.Linear(2048, num_classes, rngs=rngs)

    @classmethod
    def pretrained(cls, weights: str | os.PathLike[str] | None = None) -> InceptionV3:
        """The network in eval mode with torchvision's ImageNet weights.

        Args:
            weights: A local copy of `model.safetensors` from `timm/inception_v3.tv_in1k` on Hugging Face.
                By default that file is downloaded once.
        """
        network = nnx.eval_shape(lambda: cls(rngs=nnx.Rngs(0)))
        load_torch_weights(
            network, hub_weights(_REPOSITORY) if weights is None else weights, skip=["AuxLogits"]
        )
        network.eval()
        return network

    @classmethod
    def check_dim(cls, dim: int) -> None:
        if dim not in cls.FEATURE_DIMS:
            raise ConfigError(f"Inception-v3 has no features with dim={dim}. Choose from {cls.FEATURE_DIMS}.")

    def features(self, images: jax.Array, dim: int = 2048) -> jax.Array:
        """The spatial mean of the stage that has `dim` channels: 64, 192, 768 or 2048, the last."""
        self.check_dim(dim)
        blocks_17 = (self.Mixed_6b, self.Mixed_6c, self.Mixed_6d, self.Mixed_6e)
        stages = (
            (self.Conv2d_1a_3x3, self.Conv2d_2a_3x3, self.Conv2d_2b_3x3, _halve),
            (self.Conv2d_3b_1x1, self.Conv2d_4a_3x3, _halve),
            (self.Mixed_5b, self.Mixed_5c, self.Mixed_5d, self.Mixed_6a, *blocks_17),
            (self.Mixed_7a, self.Mixed_7b, self.Mixed_7c),
        )
        x = images
        for stage in stages[: self.FEATURE_DIMS.index(dim) + 1]:
            for layer in stage:
                x = layer(x)
        return x.mean(axis=(1, 2))

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.fc(self.features(images))
