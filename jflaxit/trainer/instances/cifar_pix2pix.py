"""Colour grey photos: pix2pix (Isola et al. 2017) on CIFAR-10, or on a folder of images."""

import os
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jflaxit.dataset import Cifar10, DataLoadersFactory
from jflaxit.dataset.augment import RandomFlip
from jflaxit.devices import DeviceIds
from jflaxit.errors import ConfigError
from jflaxit.model import Model
from jflaxit.models import build
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics, first_of
from jflaxit.trainer.gan import Pix2pixGanTrainer
from jflaxit.trainer.instances.launch import choose_logdir, launch
from jflaxit.trainer.instances.rates import falling_rate
from jflaxit.trainer.instances.resolution import fold, unfold

_DEFAULT_DATA = "datasets/cifar10"
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601


def block(before: int, after: int, size: int, rngs: nnx.Rngs) -> nnx.Sequential:
    conv = nnx.Conv(before, after, (size, size), use_bias=False, rngs=rngs)
    return nnx.Sequential(conv, nnx.BatchNorm(after, momentum=0.9, rngs=rngs), nnx.relu)


class Colourizer(nnx.Module):
    """A small U-Net that adds colour to a grey image whose sides are multiples of 8."""

    def __init__(self, width: int = 16, *, rngs: nnx.Rngs) -> None:
        self.down2 = block(4, width, 3, rngs)
        self.down4 = nnx.Sequential(
            block(4 * width, 2 * width, 1, rngs), block(2 * width, 2 * width, 3, rngs)
        )
        self.down8 = nnx.Sequential(
            block(8 * width, 4 * width, 1, rngs), block(4 * width, 4 * width, 3, rngs)
        )
        self.scene = nnx.Linear(4 * width, 4 * width, rngs=rngs)
        self.up4 = block(3 * width, 4 * width, 3, rngs)
        self.colour = nnx.Linear(2 * width, 3, kernel_init=nnx.initializers.normal(0.01), rngs=rngs)

    def __call__(self, grey: jax.Array) -> jax.Array:
        half = self.down2(fold(grey))
        quarter = self.down4(fold(half))
        x = self.down8(fold(quarter))
        x += self.scene(x.mean((1, 2), keepdims=True))
        x = self.up4(jnp.concatenate([unfold(x), quarter], -1))
        colour = self.colour(jnp.concatenate([unfold(x), half], -1))
        # As in JPEG, colour needs only half the resolution of brightness.
        return grey + jax.image.resize(colour, (*grey.shape[:3], 3), "bilinear")


class PatchDiscriminator(nnx.Module):
    """Scores each patch of a colour image, given its grey version."""

    def __init__(self, width: int = 32, *, rngs: nnx.Rngs) -> None:
        self.first = nnx.SpectralNorm(nnx.Linear(64, width, rngs=rngs), rngs=rngs)
        self.middle = nnx.SpectralNorm(nnx.Conv(width, width, (3, 3), rngs=rngs), rngs=rngs)
        self.score = nnx.SpectralNorm(nnx.Linear(4 * width, 1, rngs=rngs), rngs=rngs)

    def __call__(self, grey: jax.Array, colour: jax.Array) -> jax.Array:
        x = nnx.leaky_relu(self.first(fold(fold(jnp.concatenate([grey, colour], -1)))), 0.2)
        return self.score(fold(nnx.leaky_relu(self.middle(x), 0.2)))


class CifarPix2pixGanTrainer(Pix2pixGanTrainer):
    l1_weight = 100.0

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        colour = first_of(batch)
        return (colour * jnp.array(_LUMA)).sum(-1, keepdims=True), colour

    def compute_d_loss(self) -> tuple[jax.Array, Metrics]:
        real, fake = self.netD(self.input, self.ground_truth), self.netD(self.input, self.fake)
        loss = ((real - 1) ** 2 + fake**2).mean() / 2
        return loss, {"LOSS_D": loss}

    def compute_g_loss(self) -> tuple[jax.Array, Metrics]:
        adversarial = ((self.netD(self.input, self.fake) - 1) ** 2).mean()
        l1 = abs(self.fake - self.ground_truth).mean()
        loss = adversarial + self.l1_weight * l1
        return loss, {"LOSS_G": loss, "adversarial": adversarial, "L1": l1}

    def compute_valid(self) -> Metrics:
        """`L1_grey` is the score to beat: that of leaving the input as it is."""
        return {
            "L1": abs(self.fake - self.ground_truth).mean(),
            "L1_grey": abs(self.input - self.ground_truth).mean(),
        }


def colour_images(folder: str | os.PathLike) -> DataLoadersFactory:
    """The image files in a folder, at 32x32; else CIFAR-10, which is downloaded to a new or empty folder."""
    from jflaxit.dataset.files import ImageFolder
    from jflaxit.dataset.files.images import walk_images

    folder = os.path.expanduser(folder)
    if os.path.isdir(folder) and next(walk_images(folder), None):
        return ImageFolder(folder, 32, labeled=False, batch_size=32, augment=RandomFlip())
    return Cifar10(folder, batch_size=32, augment=RandomFlip())


def start_cifarPix2pixGanTrainer(
    gpus: DeviceIds = None,
    nepochs: int = 15,
    run_type: str = "train",
    *,
    logdir: str | os.PathLike | None = None,
    data: str | os.PathLike = _DEFAULT_DATA,
    sample: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> CifarPix2pixGanTrainer:
    """Train `Colourizer` against `PatchDiscriminator`, and return the trainer."""
    if sample:
        raise ConfigError(
            "The sample in the package has no colour to learn. Leave out --sample to download CIFAR-10, or "
            "give any folder of photos: --data FOLDER."
        )
    datasets = colour_images(data)
    netG = Model(build(Colourizer), gpus)
    netD = Model(build(PatchDiscriminator, seed=1), gpus)
    rate = falling_rate(2e-3, nepochs * len(datasets.loader_train))
    optG, optD = (Optimizer(net.parameters(), "Adam", lr=rate, betas=(0.5, 0.99)) for net in (netG, netD))
    logdir = choose_logdir(logdir, "cifar-pix2pix", resume)
    trainer = CifarPix2pixGanTrainer(logdir, nepochs, gpus, netG, netD, optG, optD, datasets)
    return launch(trainer, run_type, resume, overwrite)


if __name__ == "__main__":
    start_cifarPix2pixGanTrainer()
