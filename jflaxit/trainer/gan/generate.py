"""`GenerateGanTrainer`: a generator that turns noise into samples."""

import os
from collections.abc import Sequence
from typing import Any

import jax

from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.positions import checked_count
from jflaxit.trainer.base import first_of
from jflaxit.trainer.gan.sup_gan import SupGanTrainer

_PREVIEWS = 64


class GenerateGanTrainer(SupGanTrainer):
    """`self.input` is normal noise of shape `(N, *latent_shape)`; `self.ground_truth` is real samples."""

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
        #: The generator's input for each epoch's grid of samples. By default, fixed noise.
        self.fixed_input: Any = None

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        real = first_of(batch)
        return jax.random.normal(self.rng(), (len(real), *self.latent_shape)), real

    def _preview(self, batch: Any) -> None:
        # Through get_data_from_batch, so that an override which adds labels to the noise is previewed too.
        many = jax.tree.map(
            lambda part: (
                jax.numpy.resize(part, (_PREVIEWS, *part.shape[1:])) if hasattr(part, "shape") else part
            ),
            batch,
        )
        self.input, real = self.get_data_from_batch(many, self.device)
        self.ground_truth = jax.tree.map(lambda part: part[: len(jax.tree.leaves(batch)[0])], real)
        self.fake = self.netG(self.input if self.fixed_input is None else self.fixed_input)

    def _shown_input(self) -> Any:
        return None

    @property
    def configure(self) -> dict[str, Any]:
        return super().configure | {"latent_shape": str(self.latent_shape)}
