"""Classify Fashion-MNIST."""

import os

import jax
import optax
from flax import nnx

from jflaxit.dataset import FashionMNIST
from jflaxit.dataset.augment import RandomFlip, RandomShift
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.models import build
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics
from jflaxit.trainer.instances.launch import choose_logdir, launch
from jflaxit.trainer.instances.rates import learning_on
from jflaxit.trainer.single import ClassificationTrainer


class ConvBlock(nnx.Module):
    def __init__(self, before: int, after: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(before, after, (size, size), stride, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(after, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))


class FashionNet(nnx.Module):
    """For 28x28 images. It halves them at once, where a convolution would cost the most."""

    def __init__(self, width: int = 32, num_class: int = 10, *, rngs: nnx.Rngs) -> None:
        self.body = nnx.Sequential(
            ConvBlock(1, width, 4, 2, rngs),
            ConvBlock(width, width, 3, 1, rngs),
            ConvBlock(width, 2 * width, 2, 2, rngs),
            ConvBlock(2 * width, 2 * width, 3, 1, rngs),
            ConvBlock(2 * width, 2 * width, 3, 1, rngs),
        )
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(7 * 7 * 2 * width, num_class, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(self.body(x).reshape(len(x), -1)))


class SimpleModel(nnx.Module):
    """The small network of jdit's example, for 32x32 images."""

    def __init__(self, depth: int = 32, num_class: int = 10, *, rngs: nnx.Rngs) -> None:
        halving = [nnx.Conv(depth * n, depth * 2 * n, (4, 4), 2, padding=1, rngs=rngs) for n in (1, 2, 4)]
        self.layers = nnx.List([nnx.Conv(1, depth, (3, 3), rngs=rngs), *halving])
        self.head = nnx.Conv(depth * 8, num_class, (4, 4), padding="VALID", rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return self.head(x).reshape(len(x), -1)


class FashionClassTrainer(ClassificationTrainer):
    def compute_loss(self) -> tuple[jax.Array, Metrics]:
        targets = optax.smooth_labels(jax.nn.one_hot(self.labels, self.num_class), 0.1)
        return optax.softmax_cross_entropy(self.output, targets).mean(), self.compute_valid()

    def compute_valid(self) -> Metrics:
        accuracy = (self.output.argmax(-1) == self.labels).mean()
        entropy = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return {"ACC": accuracy, "CEP": entropy}


def start_fashionClassTrainer(
    gpus: DeviceIds = None,
    nepochs: int = 20,
    run_type: str = "train",
    *,
    logdir: str | os.PathLike | None = None,
    data: str | os.PathLike = "datasets/fashion_data",
    sample: bool = False,
    simple: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> FashionClassTrainer:
    """Train `FashionNet`, or with `simple` `SimpleModel`, and return the trainer."""
    augment = [RandomFlip(), RandomShift(1)]
    datasets = FashionMNIST(data, batch_size=64, size=32 if simple else 28, sample=sample, augment=augment)
    net = Model(build(SimpleModel if simple else FashionNet), gpus)
    steps = max(nepochs * len(datasets.loader_train), 10)
    peak = 1e-3 if simple else 5e-3
    rate = learning_on(optax.warmup_cosine_decay_schedule(1e-4, peak, steps // 8, steps, 2e-5), peak, steps)
    opt = Optimizer(net.parameters(), "AdamW", lr=rate, weight_decay=0.1)
    logdir = choose_logdir(logdir, "fashion-class", resume)
    trainer = FashionClassTrainer(logdir, nepochs, gpus, net, opt, datasets, 10)
    return launch(trainer, run_type, resume, overwrite)


if __name__ == "__main__":
    start_fashionClassTrainer()
