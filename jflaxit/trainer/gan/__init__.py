"""Templates with a generator and a discriminator."""

from jflaxit.trainer.gan.generate import GenerateGanTrainer
from jflaxit.trainer.gan.pix2pix import Pix2pixGanTrainer
from jflaxit.trainer.gan.sup_gan import SupGanTrainer

__all__ = ["GenerateGanTrainer", "Pix2pixGanTrainer", "SupGanTrainer"]
