"""When a run's snapshots are written, which are kept, and which one a resumed run starts from."""

import sys
import time
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jflaxit.checkpoint import Snapshot, Store
from jflaxit.checkpoint.store import DamagedError, name_for
from jflaxit.errors import CheckpointError, DivergedError

# The share of a run's time that periodic saves may take.
_BUDGET = 0.02


def name_of(snapshot: Snapshot) -> str:
    return name_for(snapshot.state["step"], snapshot.state["position"]["epochs_done"])


def _refuse_broken_weights(snapshot: Snapshot) -> None:
    """A NaN gradient spoils the weights one step before any loss shows it."""
    for name in snapshot.state["trained"]:
        array = np.asarray(snapshot.arrays[name])
        if jnp.issubdtype(array.dtype, jnp.inexact) and not np.isfinite(array).all():
            raise DivergedError(
                f"{name} is NaN or infinite after step {snapshot.state['step']}. No checkpoint was replaced. "
                "Try a lower lr or clip_norm; trainer.debug() looks for the cause."
            )


class Saving:
    def __init__(self, store: Store) -> None:
        self.store = store
        #: The newest point that the run can be resumed from. It is saved if the run fails.
        self.latest: Snapshot | None = None
        # The best epoch waits in memory for the next save, so that quick epochs do not each cost one.
        self._best: Snapshot | None = None
        self._is_latest_saved = False
        self._best_of: dict[str, str | None] = {}
        self._saved_at, self._duration = time.monotonic(), 0.0

    def note(self, snapshot: Snapshot, is_best: bool = False) -> None:
        _refuse_broken_weights(snapshot)
        self.latest, self._is_latest_saved = snapshot, False
        if is_best:
            self._best = snapshot

    def is_due(self, seconds: float) -> bool:
        if self.store.is_busy:
            return False
        self.store.wait()
        # An interval below a second is asked for on purpose, whatever it costs.
        least = self._duration / _BUDGET if seconds >= 1 else 0
        return time.monotonic() - self._saved_at >= max(seconds, least)

    def restart_clock(self) -> None:
        self._saved_at = time.monotonic()

    def save(self, keep_last: int, when_saved: Callable[[], None]) -> None:
        """Start writing the latest snapshot, unless that is on disk already."""
        if self.latest is None or self._is_latest_saved:
            return
        self.store.wait()
        latest, best = self.latest, self._best

        def write() -> None:
            started = time.monotonic()
            try:
                for snapshot in [latest] if best is None or best is latest else [best, latest]:
                    self.store.write(name_of(snapshot), snapshot)
            except BaseException:
                # So that the next save writes them.
                self._is_latest_saved, self._best = False, self._best or best
                raise
            when_saved()
            self._prune(latest, keep_last)
            self._duration = time.monotonic() - started

        self._is_latest_saved, self._best, self._saved_at = True, None, time.monotonic()
        self.store.in_background(write)

    def _prune(self, latest: Snapshot, keep_last: int) -> None:
        names = self.store.names()
        self._best_of[name_of(latest)] = latest.state["best"]["checkpoint"]
        # A run that falls back to an earlier checkpoint needs the best epoch as of that one.
        self._best_of = {name: self._best_of.get(name) for name in names[-keep_last:]}
        kept = {*self._best_of, *self._best_of.values(), *latest.state["position"]["pinned"]}
        for name in set(names) - kept:
            self.store.remove(name)

    def read_newest(self, accept: Callable[[Snapshot, str], None]) -> Snapshot | None:
        """The newest whole checkpoint, once `accept` has taken it; None if the run has none."""
        damaged = []
        for name in reversed(self.store.names()):
            try:
                snapshot = self.store.read(name)
            except DamagedError as error:
                print(f"{error} Trying the one before it.", file=sys.stderr)
                damaged.append(name)
                continue
            accept(snapshot, f"The checkpoint {self.store.folder / name}")
            for each in damaged:
                self.store.set_aside(each)
            self.latest, self._is_latest_saved = snapshot, True
            self._best, self._best_of[name] = None, snapshot.state["best"]["checkpoint"]
            return snapshot
        if damaged:
            raise CheckpointError(
                f"Every checkpoint in {self.store.folder} is damaged. Restore one from a backup, or start "
                "anew with overwrite=True."
            )
        return None
