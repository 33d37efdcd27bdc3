"""Draw new garments: a least-squares GAN (Mao et al. 2017) on Fashion-MNIST."""

import os

import jax
from flax import nnx

from jflaxit.dataset import FashionMNIST
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.models import build
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics
from jflaxit.trainer.gan import GenerateGanTrainer
from jflaxit.trainer.instances.launch import choose_logdir, launch
from jflaxit.trainer.instances.rates import falling_rate
from jflaxit.trainer.instances.resolution import fold, unfold

LATENT_SIZE = 64


class FashionGenerator(nnx.Module):
    """Dense layers lay out a 7x7 sketch, and two convolutions refine it to 28x28."""

    def __init__(self, latent_size: int = LATENT_SIZE, width: int = 32, *, rngs: nnx.Rngs) -> None:
        self.sketch = nnx.Sequential(
            nnx.Linear(latent_size, 256, use_bias=False, rngs=rngs),
            nnx.BatchNorm(256, momentum=0.9, rngs=rngs),
            nnx.relu,
            nnx.Linear(256, 7 * 7 * width, use_bias=False, rngs=rngs),
            nnx.BatchNorm(7 * 7 * width, momentum=0.9, rngs=rngs),
            nnx.relu,
        )
        self.middle = nnx.Conv(width, 2 * width, (3, 3), rngs=rngs)
        self.last = nnx.Conv(width // 2, 4, (3, 3), rngs=rngs)

    def __call__(self, noise: jax.Array) -> jax.Array:
        x = self.sketch(noise).reshape(len(noise), 7, 7, -1)
        x = unfold(nnx.relu(self.middle(x)))
        return unfold(nnx.tanh(self.last(x)))


class FashionDiscriminator(nnx.Module):
    """Every layer has spectral normalization (Miyato et al. 2018)."""

    def __init__(self, width: int = 32, *, rngs: nnx.Rngs) -> None:
        self.first = nnx.SpectralNorm(nnx.Conv(4, width // 2, (3, 3), rngs=rngs), rngs=rngs)
        self.middle = nnx.SpectralNorm(nnx.Conv(2 * width, width, (3, 3), rngs=rngs), rngs=rngs)
        self.hidden = nnx.SpectralNorm(nnx.Linear(7 * 7 * width, 128, rngs=rngs), rngs=rngs)
        self.score = nnx.SpectralNorm(nnx.Linear(128, 1, rngs=rngs), rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.leaky_relu(self.first(fold(images)), 0.2)
        x = nnx.leaky_relu(self.middle(fold(x)), 0.2)
        return self.score(nnx.leaky_relu(self.hidden(x.reshape(len(x), -1)), 0.2))


class FashionGenerateGanTrainer(GenerateGanTrainer):
    def compute_d_loss(self) -> tuple[jax.Array, Metrics]:
        real, fake = self.netD(self.ground_truth), self.netD(self.fake)
        loss = ((real - 1) ** 2 + fake**2).mean() / 2
        return loss, {"LOSS_D": loss, "D_real": real.mean(), "D_fake": fake.mean()}

    def compute_g_loss(self) -> tuple[jax.Array, Metrics]:
        loss = ((self.netD(self.fake) - 1) ** 2).mean() / 2
        return loss, {"LOSS_G": loss}


def start_fashionGenerateGanTrainer(
    gpus: DeviceIds = None,
    nepochs: int = 10,
    run_type: str = "train",
    *,
    logdir: str | os.PathLike | None = None,
    data: str | os.PathLike = "datasets/fashion_data",
    sample: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> FashionGenerateGanTrainer:
    """Train `FashionGenerator` against `FashionDiscriminator`, and return the trainer."""
    datasets = FashionMNIST(data, batch_size=50, size=28, sample=sample)
    netG = Model(build(FashionGenerator), gpus)
    netD = Model(build(FashionDiscriminator, seed=1), gpus)
    steps = nepochs * len(datasets.loader_train)
    optG, optD = (
        Optimizer(net.parameters(), "Adam", lr=falling_rate(rate, steps), betas=(0.5, 0.99))
        for net, rate in [(netG, 1e-3), (netD, 2e-3)]
    )
    logdir = choose_logdir(logdir, "fashion-gan", resume)
    trainer = FashionGenerateGanTrainer(logdir, nepochs, gpus, netG, netD, optG, optD, datasets, LATENT_SIZE)
    return launch(trainer, run_type, resume, overwrite)


if __name__ == "__main__":
    start_fashionGenerateGanTrainer()
