"""`GenerateGanTrainer`: a generator that turns noise into samples."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jflaxit.checks import checked_count
from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import first_of
from jflaxit.trainer.gan.sup_gan import SupGanTrainer
from jflaxit.trainer.previews import GRID_IMAGES


class GenerateGanTrainer(SupGanTrainer):
    """`self.input` is normal noise of shape `(N, *latent_shape)`; `self.ground_truth` is real samples."""

    #: The generator's input for each epoch's grid of samples. By default, fixed noise.
    fixed_input: Any = None

    def __init__(
        self,
        logdir: str | os.PathLike,
        nepochs: int,
        gpu_ids_abs: DeviceIds,
        netG: Model,
        netD: Model,
        optG: Optimizer,
        optD: Optimizer,
        datasets: DataLoadersFactory,
        latent_shape: int | Sequence[int],
        **options: Any,
    ) -> None:
        super().__init__(logdir, nepochs, gpu_ids_abs, netG, netD, optG, optD, datasets, **options)
        sizes = latent_shape if isinstance(latent_shape, Sequence) else [latent_shape]
        self.latent_shape = tuple(checked_count("A size in latent_shape", size) for size in sizes)

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        real = first_of(batch)
        return jax.random.normal(self.rng(), (len(real), *self.latent_shape)), real

    def _preview(self, batch: Any) -> None:
        # Through get_data_from_batch, so that an override which adds labels to the noise is previewed too.
        self.ground_truth = self.get_data_from_batch(batch, self.device)[1]
        self.input = self.fixed_input
        if self.input is None:
            self.input = self.get_data_from_batch(jax.tree.map(_filling_a_grid, batch), self.device)[0]
        self.fake = self.netG(self.input)

    def _shown_input(self) -> Any:
        return None

    @property
    def configure(self) -> dict[str, Any]:
        return super().configure | {"latent_shape": str(self.latent_shape)}


def _filling_a_grid(part: Any) -> Any:
    return jnp.resize(part, (GRID_IMAGES, *part.shape[1:])) if getattr(part, "ndim", 0) else part
