"""`Pix2pixGanTrainer`: a generator that turns one image into another."""

from jflaxit.trainer.gan.sup_gan import SupGanTrainer


class Pix2pixGanTrainer(SupGanTrainer):
    """A batch is `(input, ground_truth)`. Each epoch shows the same inputs beside their fakes and targets."""
