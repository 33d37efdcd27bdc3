"""Compress Fashion-MNIST to 32 numbers an image."""

import os

import jax
from flax import nnx

from jflaxit.dataset import FashionMNIST
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.models import build
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics
from jflaxit.trainer.instances.launch import choose_logdir, launch
from jflaxit.trainer.instances.rates import falling_rate
from jflaxit.trainer.single import AutoEncoderTrainer

CODE_SIZE = 32


def dense(before: int, hidden: int, after: int, rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Linear(before, hidden, rngs=rngs), nnx.relu, nnx.Linear(hidden, after, rngs=rngs)
    )


class FashionAutoEncoder(nnx.Module):
    """For 28x28 images."""

    def __init__(self, code_size: int = CODE_SIZE, hidden: int = 512, *, rngs: nnx.Rngs) -> None:
        self.encoder = dense(28 * 28, hidden, code_size, rngs)
        self.decoder = dense(code_size, hidden, 28 * 28, rngs)

    def encode(self, images: jax.Array) -> jax.Array:
        return self.encoder(images.reshape(len(images), -1))

    def decode(self, codes: jax.Array) -> jax.Array:
        return nnx.tanh(self.decoder(codes)).reshape(-1, 28, 28, 1)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.decode(self.encode(images))


class FashionAutoEncoderTrainer(AutoEncoderTrainer):
    def compute_loss(self) -> tuple[jax.Array, Metrics]:
        metrics = self.compute_valid()
        return metrics["MSE"], metrics

    def compute_valid(self) -> Metrics:
        return {"MSE": ((self.output - self.ground_truth) ** 2).mean()}


def start_fashionAutoencoderTrainer(
    gpus: DeviceIds = None,
    nepochs: int = 10,
    run_type: str = "train",
    *,
    logdir: str | os.PathLike | None = None,
    data: str | os.PathLike = "datasets/fashion_data",
    sample: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> FashionAutoEncoderTrainer:
    """Train `FashionAutoEncoder`, and return the trainer."""
    datasets = FashionMNIST(data, batch_size=100, size=28, sample=sample)
    net = Model(build(FashionAutoEncoder), gpus)
    rate = falling_rate(2e-3, nepochs * len(datasets.loader_train))
    opt = Optimizer(net.parameters(), "Adam", lr=rate)
    logdir = choose_logdir(logdir, "fashion-autoencoder", resume)
    trainer = FashionAutoEncoderTrainer(logdir, nepochs, gpus, net, opt, datasets)
    return launch(trainer, run_type, resume, overwrite)


if __name__ == "__main__":
    start_fashionAutoencoderTrainer()
