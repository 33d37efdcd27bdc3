"""Which epoch is the best so far by a validation metric, and whether to stop waiting for a better one."""

import math
import re
import warnings
from dataclasses import dataclass
from typing import Any

from jflaxit.errors import ConfigError

_DIRECTIONS = {
    "max": re.compile("acc|accuracy|f1|auc|auroc|precision|recall|iou|dice|psnr|ssim|r2"),
    "min": re.compile("loss|cep|ce|nll|err|error|mse|rmse|mae|l1|l2|fid|kid|ppl|perplexity"),
}


def words_in(name: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", name.lower()))


def direction_of(name: str) -> str | None:
    """Which of "max" and "min" is better, where the words of a metric's name leave no doubt."""
    words = words_in(name)
    directions = [direction for direction, known in _DIRECTIONS.items() if any(map(known.fullmatch, words))]
    return directions[0] if len(directions) == 1 and not words & {"neg", "negative", "minus"} else None


def check_monitor(monitor: str | None, mode: str | None) -> None:
    if mode not in (None, "min", "max"):
        raise ConfigError(f'monitor_mode must be "min" or "max", got {mode!r}.')
    if mode and not monitor:
        raise ConfigError("monitor_mode needs monitor, the name of the validation metric that it is about.")
    if monitor and not (mode or direction_of(monitor)):
        raise ConfigError(f'Is a higher {monitor!r} better? Pass monitor_mode="max" or monitor_mode="min".')


@dataclass
class Best:
    metric: str | None = None
    mode: str | None = None
    score: float | None = None
    epoch: int | None = None
    #: The name of that epoch's checkpoint.
    checkpoint: str | None = None
    #: Scores since the last that was better by more than `min_delta`, and that one.
    stale: int = 0
    mark: float | None = None
    #: The `nepochs` of the run that gave up waiting. Asking for more epochs renews the patience.
    gave_up_at: int | None = None

    @property
    def summary(self) -> str:
        if self.epoch is None:
            return f"{self.metric} was NaN in every epoch, as it is if any one batch divides 0 by 0"
        return f"{self.metric} was best at epoch {self.epoch}, with {self.score}"

    def must_stop(self, trainer: Any) -> bool:
        if self.gave_up_at is not None and trainer.nepochs > self.gave_up_at:
            self.stale, self.gave_up_at = 0, None
        return trainer.patience is not None and self.stale >= trainer.patience

    def consider(self, trainer: Any, metrics: dict[str, float], checkpoint: str) -> bool:
        """Take in an epoch's validation metrics, and say whether it is the new best."""
        if not metrics and trainer._can_validate:
            return False  # This epoch's validation was skipped.
        metric = trainer.monitor or self.metric or trainer._default_monitor(metrics)
        if metric is None or (metric not in metrics and not trainer._is_logged_every_epoch(metric)):
            if metric is None and trainer.patience is not None:
                raise ConfigError(
                    f"patience needs a validation metric to watch. Pass monitor=, one of {list(metrics)}."
                )
            return False
        if metric not in metrics:
            if not trainer.monitor:
                return False
            raise ConfigError(f"monitor={metric!r} is not among the validation metrics: {list(metrics)}.")
        mode = trainer.monitor_mode or direction_of(metric)
        if (metric, mode) != (self.metric, self.mode):
            if self.metric is not None:
                warnings.warn(
                    f"The best epoch so far, {self.epoch}, was chosen by the {self.mode} of {self.metric}. "
                    f"By the {mode} of {metric}, it is chosen among those from {trainer.current_epoch} on.",
                    stacklevel=2,
                )
            vars(self).update(vars(Best(metric, mode)))
        score, sign = metrics[metric], 1 if mode == "max" else -1

        def beats(other: float | None, margin: float = 0) -> bool:
            return not math.isnan(score) and (other is None or sign * (score - other) > margin)

        if beats(self.mark, trainer.min_delta):
            self.stale, self.mark = 0, score
        else:
            self.stale += 1
        self.gave_up_at = None
        if self.must_stop(trainer):
            self.gave_up_at = trainer.nepochs
        if not beats(self.score):
            return False
        self.score, self.epoch, self.checkpoint = score, trainer.current_epoch, checkpoint
        return True
