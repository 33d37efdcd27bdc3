"""`Pix2pixGanTrainer`: a generator that turns one image into another."""

from jflaxit.trainer.base import Metrics
from jflaxit.trainer.gan.sup_gan import SupGanTrainer

_PAIRED_METRICS = ("L1", "L2", "MAE", "MSE", "RMSE", "PSNR", "SSIM")


class Pix2pixGanTrainer(SupGanTrainer):
    """A batch is `(input, ground_truth)`. Each epoch shows the fakes of the same inputs."""

    def _default_monitor(self, metrics: Metrics) -> str | None:
        paired = (key for key in metrics if key.upper() in _PAIRED_METRICS)
        return super()._default_monitor(metrics) or next(paired, None)
