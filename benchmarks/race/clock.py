"""How a runner tells the race that an epoch has ended, and learns whether to start another."""

import os
import select
import sys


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
