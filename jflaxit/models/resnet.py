"""ResNet-18 and ResNet-50 (He et al. 2016), with the layer names of torchvision and timm."""

import os
from typing import ClassVar, Self

import jax
import numpy as np
from flax import nnx

from jflaxit.checks import checked_count
from jflaxit.errors import ConfigError
from jflaxit.models.torch_weights import hub_weights, load_torch_weights

_IMAGENET_CLASSES = 1000
# ImageNet's statistics, for pixels in [-1, 1].
_MEAN = 2 * np.array([0.485, 0.456, 0.406], np.float32) - 1
_STD = 2 * np.array([0.229, 0.224, 0.225], np.float32)


def _conv(inputs: int, outputs: int, side: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    # Not "SAME", which with a stride pads one side more and so samples other pixels than PyTorch.
    return nnx.Conv(inputs, outputs, (side, side), stride, padding=side // 2, use_bias=False, rngs=rngs)


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)


class _Block(nnx.Module):
    """Convolutions given as (outputs, side, stride), and a shortcut around them."""

    def __init__(self, inputs: int, layers: list[tuple[int, int, int]], rngs: nnx.Rngs) -> None:
        self.depth, width = len(layers), inputs
        for number, (outputs, side, stride) in enumerate(layers, 1):
            setattr(self, f"conv{number}", _conv(width, outputs, side, stride, rngs))
            setattr(self, f"bn{number}", _norm(outputs, rngs))
            width = outputs
        stride = max(stride for _, _, stride in layers)
        projection = () if width == inputs else (_conv(inputs, width, 1, stride, rngs), _norm(width, rngs))
        self.downsample = nnx.Sequential(*projection) if projection else None

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x if self.downsample is None else self.downsample(x)
        for number in range(1, self.depth + 1):
            x = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(x))
            x = nnx.relu(x + shortcut if number == self.depth else x)
        return x


class _ResNet(nnx.Module):
    """Takes grey or colour images of any size in [-1, 1], as the datasets give them. The head is `fc`."""

    _blocks: ClassVar[tuple[int, ...]]
    _repository: ClassVar[str]
    layer1: nnx.Sequential
    layer2: nnx.Sequential
    layer3: nnx.Sequential
    layer4: nnx.Sequential

    def __init__(self, num_class: int = _IMAGENET_CLASSES, *, rngs: nnx.Rngs) -> None:
        self.conv1, self.bn1 = _conv(3, 64, 7, 2, rngs), _norm(64, rngs)
        width = 64
        for stage, count in enumerate(self._blocks):
            blocks = []
            for index in range(count):
                layers = self._block_layers(64 << stage, stride=2 if stage and not index else 1)
                blocks.append(_Block(width, layers, rngs))
                width = layers[-1][0]
            setattr(self, f"layer{stage + 1}", nnx.Sequential(*blocks))
        self.fc = nnx.Linear(width, checked_count("num_class", num_class), rngs=rngs)

    @staticmethod
    def _block_layers(width: int, stride: int) -> list[tuple[int, int, int]]:
        raise NotImplementedError

    @classmethod
    def pretrained(cls, num_class: int | None = None, weights: str | os.PathLike[str] | None = None) -> Self:
        """The network with ImageNet weights.

        Args:
            num_class: The outputs of a new head, which starts at zero. None keeps ImageNet's 1000 classes,
                and gives the network in eval mode.
            weights: A safetensors file of timm's or torchvision's ResNet. By default timm's is downloaded.
        """
        outputs = _IMAGENET_CLASSES if num_class is None else num_class
        network = nnx.eval_shape(lambda: cls(outputs, rngs=nnx.Rngs(0)))
        path = hub_weights(cls._repository) if weights is None else weights
        load_torch_weights(network, path, skip=[] if num_class is None else ["fc"])
        if num_class is None:
            network.eval()
        else:
            # Random weights here would send noise into the backbone with the first gradients.
            zeros = nnx.initializers.zeros
            network.fc = nnx.Linear(network.fc.in_features, outputs, kernel_init=zeros, rngs=nnx.Rngs(0))
        return network

    def features(self, images: jax.Array) -> jax.Array:
        """What the head sees: 512 numbers for each image in ResNet-18, and 2048 in ResNet-50."""
        if images.ndim != 4 or images.shape[-1] not in (1, 3) or images.dtype.kind in "iu":
            raise ConfigError(
                "A ResNet takes floats in [-1, 1] of shape (N, height, width, 1 or 3), but got "
                f"{images.dtype} of shape {images.shape}. Scale the pixels, and put the channels last."
            )
        x = nnx.relu(self.bn1(self.conv1((images - _MEAN) / _STD)))
        x = nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))
        return self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean(axis=(1, 2))

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.fc(self.features(images))


class ResNet18(_ResNet):
    _blocks, _repository = (2, 2, 2, 2), "timm/resnet18.a1_in1k"

    @staticmethod
    def _block_layers(width: int, stride: int) -> list[tuple[int, int, int]]:
        return [(width, 3, stride), (width, 3, 1)]


class ResNet50(_ResNet):
    _blocks, _repository = (3, 4, 6, 3), "timm/resnet50.a1_in1k"

    @staticmethod
    def _block_layers(width: int, stride: int) -> list[tuple[int, int, int]]:
        return [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
