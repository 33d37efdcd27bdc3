"""Holds back Ctrl-C and SIGTERM until the run is at a point from which it can be resumed."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jflaxit.signals import stop_signals_sent_to


class Interrupted(BaseException):
    """Unwinds the loop once a signal has come."""


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None

    def _note(self, number: int, frame: Any) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """On leaving, a signal that came has the effect it would have had. A second Ctrl-C does not wait."""
        self.received, stopped = None, False
        try:
            with stop_signals_sent_to(self._note):
                yield
        except Interrupted:
            stopped = True
        received, self.received = self.received, None
        if received:
            sys.stdout.flush()
            signal.raise_signal(received)
            if stopped:  # The program's own handler returned, but the run is not finished.
                raise SystemExit(128 + received)
