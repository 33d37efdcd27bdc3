"""Times whole epochs from inside a runner, and tells a slow one when to stop."""

import time
from itertools import pairwise


class Clock:
    def __init__(self, epochs: int, steady_limit: float) -> None:
        self._epochs, self._steady_limit = epochs, steady_limit
        self._marks = [time.perf_counter()]
        self.valid_losses: list[float] = []

    def end_epoch(self, valid_loss: float) -> None:
        """Call it at the same point of every epoch. Reading the loss waits for all queued work."""
        self.valid_losses.append(float(valid_loss))
        self._marks.append(time.perf_counter())

    @property
    def seconds(self) -> list[float]:
        """Of each epoch. The first includes building and compiling."""
        return [end - start for start, end in pairwise(self._marks)]

    @property
    def is_done(self) -> bool:
        steady = self.seconds[1:]
        is_slow = bool(steady) and sum(steady) + steady[-1] > self._steady_limit
        return is_slow or len(self.seconds) >= self._epochs
