"""Takes the records of steps off the device in bulk, checks them, and logs them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jflaxit.engine import Emitted, Tag
from jflaxit.errors import DataError, DivergedError
from jflaxit.monitor import Progress
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find

_SECONDS_BETWEEN_WRITES = 0.25
_MAX_PENDING = 1000

Columns = dict[str, np.ndarray]


class FailedCheck(DataError):
    """A step has met a value, such as a label, that cannot be right."""

    def __init__(self, problem: str, place: str = "") -> None:
        super().__init__(f"{place}: {problem}" if place else problem)
        self.problem = problem


def raise_failed_check(tag: Tag, columns: Columns, where: Callable[[int], str]) -> None:
    if tag.kind == "check" and not columns["holds"].all():
        row = int(columns["holds"].argmin())
        raise FailedCheck(tag.name.format(columns["value"][row].item()), where(row))


class Means:
    """Weighted means by key. Sums run in order, so they do not depend on how the rows were grouped."""

    def __init__(self, totals: dict[str, list[float]]) -> None:
        self._totals = totals

    def add(self, columns: Columns, weight: float = 1) -> None:
        for key, column in columns.items():
            total, count = self._totals.get(key, (0.0, 0))
            running = np.cumsum(np.concatenate([[total], column.astype(np.float64) * weight]))
            self._totals[key] = [float(running[-1]), count + weight * len(column)]

    def result(self) -> dict[str, float]:
        return {key: total / count for key, (total, count) in self._totals.items()}


class Journal:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.progress: Progress | None = None
        #: For each tag, the running totals of this epoch's metrics.
        self.totals: dict[str, dict[str, list[float]]] = {}
        self.copy_to: list[Emitted] | None = None
        self._pending: deque[Emitted] = deque()
        self.restart()

    def restart(self) -> None:
        """Forget what is not logged yet, and time the steps from now."""
        self._pending.clear()
        self._written_at = time.perf_counter()
        self._tick = self._trainer.step

    def add(self, emitted: Emitted) -> None:
        self._pending.append(emitted)
        if self.copy_to is not None:
            self.copy_to.append(emitted)

    def poll(self) -> None:
        """Now and then, log what the device has finished, without waiting for the rest."""
        if len(self._pending) > _MAX_PENDING:
            self.flush()
        elif time.perf_counter() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write(lambda emitted: emitted.is_ready())

    def flush(self) -> None:
        self._write(lambda emitted: True)

    def _write(self, is_wanted: Callable[[Emitted], bool]) -> None:
        taken = []
        while self._pending and is_wanted(self._pending[0]):
            taken.append(self._pending.popleft())
        if not taken:
            return
        groups = list(_grouped(taken))
        faults = sorted(_faults(groups), key=lambda fault: fault[:2])
        last = faults[0][0] if faults else math.inf
        newest: dict[str, float] = {}
        for tag, steps, columns in groups:
            keep = steps <= last
            self._log(tag, steps[keep], {key: column[keep] for key, column in columns.items()})
            if tag.kind == "metrics":
                newest |= {key: float(column[-1]) for key, column in columns.items()}
        if faults:
            self._pending.clear()
            raise faults[0][2]
        self._log_speed(taken, newest)

    def _log(self, tag: Tag, steps: np.ndarray, columns: Columns) -> None:
        trainer = self._trainer
        if tag.kind == "metrics":
            trainer.loger.write_rows(tag.name, steps, trainer.current_epoch, columns)
            trainer.watcher.scalar_series(tag.name, steps, columns)
            Means(self.totals.setdefault(tag.name, {})).add(columns)
        elif tag.kind == "update" and len(steps):
            rates = columns["lr"]
            # A constant stretch needs only its ends.
            bends = np.concatenate([[True], (rates[1:-1] != rates[:-2]) | (rates[1:-1] != rates[2:]), [True]])
            bends = bends[: len(rates)]
            name = next((k for k, opt in find(trainer, Optimizer).items() if opt is tag.source), tag.name)
            trainer.watcher.scalar_series("learning_rate", steps[bends], {name: rates[bends]})

    def _log_speed(self, taken: list[Emitted], newest: dict[str, float]) -> None:
        first, samples = self._tick, 0
        for emitted in taken:
            last = emitted.first_tick + emitted.steps - 1
            if last > self._tick and emitted.samples:
                samples, self._tick = samples + emitted.steps * emitted.samples, last
        now = time.perf_counter()
        if samples:
            speed = {"samples_per_second": samples / (now - self._written_at)}
            self._trainer.watcher.scalars(speed, self._tick, tag="speed")
        self._written_at = now
        if self.progress:
            self.progress.advance(self._tick - first, samples, newest)


def _grouped(taken: list[Emitted]) -> Iterator[tuple[Tag, np.ndarray, Columns]]:
    """The records joined by tag, for as long as a tag keeps its keys."""
    groups: list[tuple[Tag, list[np.ndarray], list[Columns]]] = []
    latest: dict[Tag, int] = {}
    for emitted in taken:
        steps = np.arange(emitted.first_tick, emitted.first_tick + emitted.steps)
        for tag, columns in emitted.fetch():
            if tag not in latest or list(groups[latest[tag]][2][0]) != list(columns):
                latest[tag] = len(groups)
                groups.append((tag, [], []))
            groups[latest[tag]][1].append(steps)
            groups[latest[tag]][2].append(columns)
    for tag, all_steps, parts in groups:
        order = np.argsort(steps := np.concatenate(all_steps), kind="stable")
        yield tag, steps[order], {key: np.concatenate([p[key] for p in parts])[order] for key in parts[0]}


def _faults(groups: list[tuple[Tag, np.ndarray, Columns]]) -> Iterator[tuple[int, int, Exception]]:
    """(step, rank, error). A failed check ranks first, since bad data is often what makes a loss NaN."""
    for tag, steps, columns in groups:
        try:
            raise_failed_check(tag, columns, lambda row, steps=steps: f"Step {steps[row]}")  # type: ignore[misc]
        except DataError as error:
            yield steps[columns["holds"].argmin()], 0, error
        if tag.kind == "update" and not np.isfinite(columns["loss"]).all():
            row = np.isfinite(columns["loss"]).argmin()
            message = (
                f"The loss of {tag.name} is {columns['loss'][row]} at step {steps[row]}. No checkpoint was "
                "replaced. Fill any gaps (NaN) in the data, or try a lower lr or clip_norm; trainer.debug() "
                "looks for the cause."
            )
            yield steps[row], 1, DivergedError(message)
