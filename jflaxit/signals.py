"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def stop_signals_sent_to(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """For a while. Signals that are ignored stay so, and outside the main thread nothing changes."""
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    earlier = {n: signal.getsignal(n) for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)}
    try:
        for number in earlier:
            signal.signal(number, handler)
        yield
    finally:
        for number, previous in earlier.items():
            signal.signal(number, previous)
