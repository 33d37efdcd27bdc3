"""The progress bar of a run."""

import sys
import time
from collections.abc import Mapping
from typing import Any

# A narrow terminal cuts off the end, so the metrics, of which there may be many, come last.
_BAR = "{desc} {percentage:3.0f}%|{bar}| {unit}"
_COUNTER = "{desc} {n_fmt} steps, {unit}"


def _figures(metrics: Mapping[str, Any]) -> list[str]:
    return [f"{key}={float(value):.4g}" for key, value in metrics.items()]


class Progress:
    """A tqdm bar per epoch on stderr that leaves one line behind. Silent unless stderr is a terminal.

    Args:
        nepochs: The number of the run's last epoch.
    """

    def __init__(self, nepochs: int) -> None:
        self._nepochs = nepochs
        self._epoch = 1
        self._bar: Any = None
        self._samples = 0
        self._started = self._advanced = 0.0
        self._seconds_per_epoch: float | None = None
        self._is_whole_epoch = True

    def start_epoch(self, epoch: int, total_steps: int | None, done: int = 0) -> None:
        """Open the bar. `done` steps were trained before a resume; `total_steps` may be unknown."""
        self.close()
        if sys.stderr is None or not sys.stderr.isatty():
            return
        from tqdm import tqdm

        self._epoch, self._samples, self._is_whole_epoch = epoch, 0, not done
        self._started = self._advanced = time.perf_counter()
        self._bar = tqdm(
            desc=f"Epoch {epoch:>{len(str(self._nepochs))}}/{self._nepochs}",
            total=total_steps,
            initial=done,
            leave=False,
            dynamic_ncols=True,
            miniters=1,
            unit="starting",
            bar_format=_BAR if total_steps else _COUNTER,
        )

    def advance(self, steps: int, samples: int, metrics: Mapping[str, float]) -> None:
        """Count `steps` more steps over `samples` more samples, and show the newest metrics."""
        if self._bar is None:
            return
        self._samples += samples
        self._advanced = time.perf_counter()
        pace = ", ".join([*self._time_left(self._bar.n + steps), self._rate()])
        # Passed as the unit, because tqdm puts a comma before its postfix.
        self._bar.unit = " ".join([pace, *_figures(metrics)])
        self._bar.update(steps)

    def end_epoch(self, summary: Mapping[str, float]) -> None:
        """Replace the bar by a line with the epoch's results."""
        if self._bar is None:
            return
        bar, seconds = self._bar, time.perf_counter() - self._started
        if self._is_whole_epoch:
            self._seconds_per_epoch = seconds
        self.close()
        duration = f"{seconds:.1f}s" if seconds < 60 else bar.format_interval(seconds)
        bar.write("  ".join([bar.desc, *_figures(summary), f"[{duration}, {self._rate()}]"]), file=sys.stderr)

    def close(self) -> None:
        """Remove the bar, if one is open."""
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _rate(self) -> str:
        rate = self._samples / max(self._advanced - self._started, 1e-9)
        return f"{rate / 1000:,.1f}k samples/s" if rate >= 999.5 else f"{rate:.3g} samples/s"

    def _time_left(self, steps: int) -> list[str]:
        """For the whole run, by the last epoch's time if there is one, since that includes validation."""
        bar, later_epochs = self._bar, self._nepochs - self._epoch
        if not bar.total or steps <= bar.initial:
            return []
        estimate = (self._advanced - self._started) / (steps - bar.initial) * bar.total
        epochs = later_epochs + max(0.0, 1 - steps / bar.total)
        return [f"{bar.format_interval(epochs * (self._seconds_per_epoch or estimate))} left"]
