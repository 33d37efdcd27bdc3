"""Keep an executor busy: one run of each task at a time, until all are done or a signal comes."""

import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager

from jflaxit.parallel.job import Switch
from jflaxit.signals import stop_signals_sent_to

_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_FOR_A_KILL = 5


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM in a list. On leaving, the first has the effect it would have had."""
    received: list[int] = []
    with stop_signals_sent_to(lambda number, frame: received.append(number)):
        yield received
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # The program's own handler returned, but runs are left.


def run_tasks(
    tasks: Iterable[list[int]],
    slots: int,
    submit: Callable[[int, int], Future],
    collect: Callable[[int, Future], None],
    switch: Switch,
    signals: list[int],
) -> None:
    """Call `submit(run, slot)` for every run of the tasks, and `collect(run, future)` when it has ended."""
    waiting, free = deque(map(deque, tasks)), list(range(slots))
    active: dict[Future, tuple[deque[int], int]] = {}
    is_stopping = False
    switch.turn_on()
    try:
        while active or (waiting and not signals):
            while waiting and free and not signals:
                task, slot = waiting.popleft(), free.pop(0)
                active[submit(task[0], slot)] = task, slot
            if signals and not is_stopping:
                is_stopping = True
                switch.stop()
                print("Waiting for the runs to save. A second Ctrl-C kills them.", file=sys.stderr)
            if signal.SIGINT in signals[1:]:
                switch.kill()
                for future in wait(active, _SECONDS_FOR_A_KILL).not_done:
                    future.cancel()
                    del active[future]
            for future in wait(active, _SECONDS_BETWEEN_LOOKS, FIRST_COMPLETED).done:
                task, slot = active.pop(future)
                free.append(slot)
                collect(task.popleft(), future)
                if task:
                    waiting.appendleft(task)
    finally:
        switch.stop()
