"""How a runner tells the race that an epoch has ended, and learns whether to start another."""

import mmap
import os
import select
import sys
import time
from collections.abc import Callable
from pathlib import Path

#: The file in a worker's folder that says for how long it has been suspended.
PAUSES = "pauses"


def shared_seconds(path: Path) -> memoryview:
    """One float, which every process that opens the file sees."""
    with path.open("a+b") as file:
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("d")


def hide_pauses() -> None:
    """Stop this process's clocks while others run, or it would do its work by the second far too often."""
    paused = shared_seconds(Path(PAUSES))

    def without_pauses(clock: Callable[[], float]) -> Callable[[], float]:
        def read() -> float:
            before, now = paused[0], clock()
            return now - before if before == paused[0] else read()

        return read

    time.monotonic, time.perf_counter = without_pauses(time.monotonic), without_pauses(time.perf_counter)


class Clock:
    """The race keeps the time, since it suspends this process whenever another has its turn."""

    def __init__(self) -> None:
        self._to_race = os.dup(1)
        os.dup2(2, 1)  # Whatever a runner prints goes with its errors.
        self.valid_losses: list[float] = []

    def end_epoch(self, valid_loss: float) -> None:
        """Call it at the same point of every epoch. Reading the loss waits for all queued work."""
        self.valid_losses.append(float(valid_loss))
        os.write(self._to_race, b".")

    @property
    def is_done(self) -> bool:
        is_input_closed = bool(select.select([sys.stdin], [], [], 0)[0])
        return is_input_closed and len(self.valid_losses) > 1
