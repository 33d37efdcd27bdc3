"""Read the batches of an indexed source ahead of time, in order, with the same bits as without workers.

A dataset that reads whole batches runs on threads. Per-sample code runs in processes, because it holds the
interpreter's lock and draws from global generators. They are started afresh, since a fork of JAX can hang.
"""

import mmap
import os
import pickle
import signal
import tempfile
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np

from jflaxit.dataset.plan import Plan
from jflaxit.dataset.sources import Batches, Indexed

_MOST_AUTOMATIC_WORKERS = 8
_CORES_LEFT_FOR_TRAINING = 2
# Below this, an epoch is over before the processes have started.
_SAMPLES_WORTH_PROCESSES = 10_000
_IDLE_SECONDS = 600
_WORKER_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "OMP_NUM_THREADS": "1"}


def worker_count(source: Indexed, asked: int) -> int:
    """Resolve `num_workers=-1`. Processes copy the dataset, so it starts them only for torchvision's."""
    if source.in_memory or asked >= 0:
        return 0 if source.in_memory else asked
    import loky

    cores = loky.cpu_count()
    if source.by_batch:
        return min(cores, _MOST_AUTOMATIC_WORKERS)
    worthwhile = source.channels_last and len(source) >= _SAMPLES_WORTH_PROCESSES
    return min(cores - _CORES_LEFT_FOR_TRAINING, _MOST_AUTOMATIC_WORKERS) if worthwhile and cores > 3 else 0


class Workers:
    """Keeps a loader's processes from one finished epoch to the next."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, Any]] = []
        weakref.finalize(self, _stop_all, self._idle)

    def __reduce__(self) -> tuple:
        return Workers, ()

    def close(self) -> None:
        _stop_all(self._idle)

    def batches(self, source: Indexed, plan: Plan, asked: int) -> Batches:
        tasks, count = source.tasks(plan), worker_count(source, asked)
        if count and source.by_batch:
            yield from _on_threads(source, plan, tasks, count)
        elif count:
            yield from self._in_processes(source, plan, tasks, count, warn=asked > 0)
        # Whatever the workers could not take.
        yield from map(partial(source.read_unseeded if source.in_memory else source.read, plan), tasks)

    def _in_processes(self, source: Indexed, plan: Plan, tasks: Iterator, count: int, warn: bool) -> Batches:
        pending: deque[Future] = deque()
        pool = self._take_pool(count)
        # The dataset is sent anew in each epoch, so that a change to it reaches the workers.
        with tempfile.TemporaryDirectory(prefix="jflaxit-") as folder:
            path = os.path.join(folder, "dataset")
            try:
                if error := _send(source, path, pool, pending):
                    if warn:
                        warnings.warn(
                            f"Reading without workers, which cannot be sent this dataset: {error}",
                            stacklevel=2,
                        )
                    return
                yield from _in_order(pool, partial(_read, path, plan), tasks, count, pending)
            finally:
                if pending:
                    pool.shutdown(kill_workers=True)
                else:
                    self._idle.append((count, pool))

    def _take_pool(self, count: int) -> Any:
        import loky

        if self._idle and self._idle[-1][0] == count:
            return self._idle.pop()[1]
        self.close()
        return loky.ProcessPoolExecutor(
            count, timeout=_IDLE_SECONDS, initializer=_leave_ctrl_c_to_the_parent, env=_WORKER_ENVIRONMENT
        )


def _on_threads(source: Indexed, plan: Plan, tasks: Iterator, count: int) -> Batches:
    for task in islice(tasks, 1):
        first, safe = source.try_for_threads(plan, task)
        yield first
        if not safe:
            return
    pool = ThreadPoolExecutor(count, thread_name_prefix="jflaxit-data")
    try:
        yield from _in_order(pool, partial(source.read_unseeded, plan), tasks, count, deque())
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(pool: Executor, read: Callable, tasks: Iterator, count: int, pending: deque[Future]) -> Batches:
    """Keep two batches for each worker under way. One that failed, or was not taken, stays in `pending`."""
    pending.extend(pool.submit(read, task) for task in islice(tasks, 2 * count))
    while pending:
        batch = pending[0].result()
        pending.popleft()
        pending.extend(pool.submit(read, task) for task in islice(tasks, 1))
        yield batch


def _leave_ctrl_c_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _stop_all(idle: list[tuple[int, Any]]) -> None:
    while idle:
        idle.pop()[1].shutdown(kill_workers=True)


def _send(source: Indexed, path: str, pool: Executor, pending: deque[Future]) -> Exception | None:
    """Write the source for the workers, and have one read it. Returns what went wrong, if anything."""
    from jflaxit import pickling

    class Pickler(pickling.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # A memory map can be larger than memory, so it travels as its file's name.
            if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap) and value.mode != "c":
                order = "C" if value.flags.c_contiguous else "F"
                return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, order)
            return super().reducer_override(value)

    try:
        with open(path, "wb") as file:
            Pickler(file).dump(source)
        pending.append(pool.submit(_check, path))
        pending[0].result()
    except Exception as error:
        return error
    pending.clear()
    return None


@lru_cache(maxsize=1)
def _load(path: str) -> Indexed:
    with open(path, "rb") as file:  # Written by the parent, in a folder that only this user can enter.
        return pickle.load(file)


def _check(path: str) -> None:
    _load(path)


def _read(path: str, plan: Plan, task: tuple) -> Any:
    return _load(path).read(plan, task)
