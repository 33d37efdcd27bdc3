"""What is raced: each network once, with its data, batch and length."""

from dataclasses import dataclass, replace
from typing import Literal

from benchmarks.race.layers import (
    BatchNorm,
    Conv,
    Dense,
    Embed,
    Flatten,
    MaxOverSequence,
    MaxPool,
    MeanOverImage,
    Network,
    Relu,
    Residual,
    count_parameters,
    multiply_adds,
)

CLASSES = 10
TOKENS = 10_000
LATENT = (1, 1, 256)
SHAPES = {"images": (32, 32, 1), "text": (128,)}
#: Every runner uses Adam at this rate, with PyTorch's other defaults.
RATE = 2e-4
#: The race ends a run long before the first. The time of a whole process is given for the second.
MOST_EPOCHS, REPORTED_EPOCHS = 30, 10


@dataclass(frozen=True)
class Workload:
    """An epoch is sized to take the fastest peer about a second on 2 cores."""

    task: Literal["classify", "reconstruct", "generate"]
    #: One network, or a generator and its discriminator.
    networks: tuple[Network, ...]
    batch: int
    steps: int
    data: str = "images"
    #: Keras and bare Flax run this share of each epoch where XLA's own convolutions are several times slower.
    #: Neither has work for each epoch that a shorter one would magnify.
    plain_xla_share: float = 1.0
    #: The peers' tuning. Keras loops with `lax.scan`, in which a CPU runs convolutions many times slower.
    keras_steps_per_execution: int = 1
    torch_channels_last: bool = True
    is_on_gpu: bool = False

    @property
    def valid_steps(self) -> int:
        """A sixth of training, as in Fashion-MNIST."""
        return max(round(self.steps / 6), 1)

    @property
    def samples(self) -> int:
        return self.steps * self.batch

    @property
    def parameters(self) -> int:
        return sum(map(count_parameters, self.networks))

    def scaled(self, scale: float) -> Workload:
        return replace(self, steps=max(round(self.steps * scale), 1))

    def on_gpu(self) -> Workload:
        """A GPU gets the steps of a whole Fashion-MNIST epoch, and runs convolutions well inside a loop."""
        tuning = {"plain_xla_share": 1.0, "keras_steps_per_execution": 26, "torch_channels_last": True}
        return replace(self, steps=936, is_on_gpu=True, **tuning)

    @property
    def flops_per_sample(self) -> float:
        """What the products of an epoch need, validation included, for each training sample."""
        shape = SHAPES[self.data]
        costs = list(multiply_adds(self.networks[-1], shape))
        # Forward, kernel gradient and input gradient. The first layer needs no input gradient.
        valid, train = sum(costs), 3 * sum(costs) - costs[0]
        if self.task == "generate":
            generator = list(multiply_adds(self.networks[0], LATENT))
            # D trains on real and fake images, then passes a gradient back to G.
            train = 2 * train + 2 * valid + 3 * sum(generator) - generator[0]
            valid = 2 * valid + sum(generator)
        return 2 * (train + valid * self.valid_steps / self.steps)


def _halve(inputs: int, outputs: int) -> Network:
    return Conv(inputs, outputs, (4, 4), 2), Relu()


def _double(inputs: int, outputs: int) -> Conv:
    return Conv(inputs, outputs, (4, 4), 2, transposed=True)


def _normalized(inputs: int, outputs: int, size: int, stride: int = 1, depthwise: bool = False) -> Network:
    return Conv(inputs, outputs, (size, size), stride, bias=False, depthwise=depthwise), BatchNorm(outputs)


def _residual(inputs: int, outputs: int, stride: int) -> Network:
    body = (*_normalized(inputs, outputs, 3, stride), Relu(), *_normalized(outputs, outputs, 3))
    return Residual(body, _normalized(inputs, outputs, 1, stride) if stride > 1 else ()), Relu()


def _separable(inputs: int, outputs: int, stride: int) -> Network:
    spatial = _normalized(inputs, inputs, 3, stride, depthwise=True)
    return *spatial, Relu(), *_normalized(inputs, outputs, 1), Relu()


MLP = (Flatten(), Dense(1024, 256), Relu(), Dense(256, 128), Relu(), Dense(128, CLASSES))

# The networks of jdit's examples at depth 32, the discriminator without its spectral normalization.
ENCODER = (Conv(1, 32, (3, 3)), Relu(), *_halve(32, 64), *_halve(64, 128))
CNN = (*ENCODER, *_halve(128, 256), Conv(256, CLASSES, (4, 4), padded=False), Flatten())
AUTOENCODER = (*ENCODER, _double(128, 64), Relu(), _double(64, 1))
GENERATOR = (
    *(Conv(LATENT[-1], 128, (4, 4), padded=False, transposed=True), Relu()),
    *(_double(128, 128), Relu(), BatchNorm(128)),
    *(_double(128, 64), Relu(), BatchNorm(64)),
    *(_double(64, 32), Relu(), BatchNorm(32)),
    Conv(32, 1, (3, 3), transposed=True),
)
DISCRIMINATOR = (
    *(Conv(1, 32, (3, 3)), Relu(0.1)),
    *(Conv(32, 64, (3, 3)), Relu(0.1), MaxPool()),
    *(Conv(64, 128, (3, 3)), Relu(0.1), MaxPool()),
    *(Conv(128, 1, (8, 8), padded=False), Flatten()),
)

RESNET = (
    *(*_normalized(1, 16, 3), Relu()),
    *(*_residual(16, 16, 1), *_residual(16, 32, 2), *_residual(32, 64, 2)),
    *(MeanOverImage(), Dense(64, CLASSES)),
)
DEPTHWISE = (
    *(*_normalized(1, 32, 3, 2), Relu()),
    *(*_separable(32, 64, 1), *_separable(64, 128, 2), *_separable(128, 128, 1)),
    *(MeanOverImage(), Dense(128, CLASSES)),
)
TEXT = (Embed(TOKENS, 64), Conv(64, 128, (5,)), Relu(), MaxOverSequence(), Dense(128, CLASSES))

WORKLOADS = {
    "mlp": Workload("classify", (MLP,), batch=64, steps=936, keras_steps_per_execution=26),
    "cnn4": Workload("classify", (CNN,), batch=4, steps=216, torch_channels_last=False),
    "cnn64": Workload("classify", (CNN,), batch=64, steps=24, plain_xla_share=1 / 2),
    "gan": Workload("generate", (GENERATOR, DISCRIMINATOR), batch=64, steps=4),
    "autoencoder": Workload("reconstruct", (AUTOENCODER,), batch=16, steps=96, plain_xla_share=1 / 4),
    "resnet": Workload("classify", (RESNET,), batch=64, steps=36, plain_xla_share=1 / 3),
    "depthwise": Workload("classify", (DEPTHWISE,), batch=64, steps=72, plain_xla_share=1 / 6),
    "text": Workload("classify", (TEXT,), batch=64, steps=120, data="text"),
}
