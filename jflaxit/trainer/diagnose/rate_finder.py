"""The learning-rate finder: train briefly at a rising rate and see how far the loss keeps falling."""

import itertools
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import optax

from jflaxit.checks import checked_count
from jflaxit.errors import ConfigError, DivergedError
from jflaxit.monitor import line_plot
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.diagnose.sandbox import fetched, first_batches, sandbox
from jflaxit.trainer.parts import find

_WINDOW, _MOST_PASSES = 9, 20
# The curve ends where the loss has risen above its first value by this many times what it had gained.
_BLOWN_UP = 2


@dataclass
class RateCurve:
    rates: np.ndarray
    #: The loss just before the update at each rate, averaged with its neighbours.
    losses: np.ndarray
    #: A tenth of the rate at the lowest loss; None if the loss never fell.
    suggestion: float | None

    def plot(self, path: str | os.PathLike | None = None) -> Any:
        """The curve as a Pillow image, saved as a PNG file if a path is given."""
        labels = {"x_label": "learning rate", "y_label": "loss"}
        return line_plot(self.rates, self.losses, path, log_x=True, mark=self.suggestion, **labels)


def find_lr(trainer: Any, opt: Optimizer | None, start: float, end: float, steps: int) -> RateCurve:
    optimizers = find(trainer, Optimizer)
    if opt is None and len(optimizers) == 1:
        (opt,) = optimizers.values()
    if opt not in optimizers.values():
        raise ConfigError(f"Pass the optimizer to try, one of the trainer's: {', '.join(optimizers)}.")
    if not 0 < start < end < math.inf:
        raise ConfigError(f"The rates must satisfy 0 < start < end, got start={start} and end={end}.")
    assert opt is not None
    count = checked_count("steps", steps, minimum=_WINDOW) * opt.configure["accumulate"]

    def batches_for(split: str, loader: Any) -> list:
        wanted = count if split == "loader_train" else 1
        return list(itertools.islice(itertools.cycle(first_batches(loader, wanted)), wanted))

    rising = optax.exponential_decay(start, steps - 1, end / start)
    with sandbox(trainer, batches_for) as records, opt.following(rising), suppress(DivergedError):
        # An optimizer may skip steps, or join in a later epoch.
        for _ in range(_MOST_PASSES):
            trainer.current_epoch += 1
            trainer.train_epoch()
            if len(_updates_of(opt, records)) >= count:
                break
        else:
            raise ConfigError(
                f"In {_MOST_PASSES} epochs of {count} steps, that optimizer took part in only "
                f"{len(_updates_of(opt, records))}. Try it on a trainer that uses it from the start."
            )
    by_rate: dict[float, list[float]] = {}
    for values in _updates_of(opt, records)[:count]:
        by_rate.setdefault(float(values["lr"]), []).append(float(values["loss"]))
    return _curve(np.array(list(by_rate)), np.array([np.mean(losses) for losses in by_rate.values()]))


def _updates_of(opt: Optimizer, records: list) -> list[dict[str, Any]]:
    return [values for _, tag, values in fetched(records) if tag.kind == "update" and tag.source is opt]


def _curve(rates: np.ndarray, raw: np.ndarray) -> RateCurve:
    raw = raw[np.logical_and.accumulate(np.isfinite(raw))]
    if len(raw) < _WINDOW:
        raise DivergedError(f"The loss was finite for only {len(raw)} updates. Lower start, or run debug().")
    # The median keeps a sudden explosion from spilling back over the minimum.
    padded = np.pad(raw, _WINDOW // 2, mode="reflect")
    losses = np.median(np.lib.stride_tricks.sliding_window_view(padded, _WINDOW), axis=1)
    lowest = int(losses.argmin())
    gain, noise = np.median(raw[:_WINDOW]) - losses[lowest], raw[:_WINDOW].std()
    beyond = np.flatnonzero(losses[lowest:] > losses[0] + _BLOWN_UP * max(gain, noise))
    stop = lowest + beyond[0] + 1 if len(beyond) else len(losses)
    return RateCurve(rates[:stop], losses[:stop], float(rates[lowest] / 10) if gain > noise else None)
