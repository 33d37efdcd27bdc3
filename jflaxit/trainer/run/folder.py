"""A trainer's hold on its logdir: nothing there changes until it has been found free, or given up."""

import uuid
from pathlib import Path
from typing import Any

from jflaxit.checkpoint import Store
from jflaxit.errors import LogdirError
from jflaxit.logdir import SAVED, RunFolder
from jflaxit.monitor import Loger, Watcher

# Changed by every trainer that takes the logdir, so that an earlier one notices.
_OWNER = ("checkpoint", "owner")


class Folder:
    def __init__(self, logdir: Any) -> None:
        self.logdir, self.files = logdir, RunFolder(logdir)
        self.watcher, self.loger = Watcher(logdir), Loger(logdir)
        self.store = Store(self.files.path("checkpoint"))
        self._token: str | None = None
        # What a constructor logs waits there, until it is known that the logdir is this run's.
        self._gate = self.loger.gate = self.watcher.gate
        self._gate.hold()

    @property
    def is_muted(self) -> bool:
        return self._gate.is_muted

    @property
    def is_mine(self) -> bool:
        """Whether the run in the logdir is this trainer's, and no other has written there since."""
        path = self.files.path(*_OWNER)
        return self._token is not None and path.is_file() and path.read_text() == self._token

    @property
    def holds_other_run(self) -> bool:
        return not self.is_mine and (self.files.holds_run or bool(self.store.names()))

    def refuse_other_run(self) -> None:
        if self.holds_other_run:
            raise LogdirError(
                f"{self.files.root} holds another run. Go on with it by train(resume=True) or --resume, "
                "replace it by train(overwrite=True) or --overwrite, or choose another logdir."
            )

    def refuse_partial_copy(self) -> None:
        if self.store.names() and not self.files.holds_run:
            raise LogdirError(
                f"{self.files.root} has checkpoints, but not the hidden folder .jflaxit, which lists a run's "
                "files. Copy the whole logdir, as `cp -r OLD NEW` does and `cp -r OLD/* NEW` does not."
            )

    def refuse_run_without_checkpoints(self) -> None:
        if self.files.has_mark(SAVED) and self.files.holds_run:
            raise LogdirError(
                f"The checkpoints of the run in {self.files.root} have been removed, so it cannot go on. "
                "Put them back, choose another logdir, or replace its logs and weights with overwrite=True."
            )

    def note_saved(self) -> None:
        if not self.files.has_mark(SAVED):
            self.files.mark(SAVED)

    def mute(self) -> None:
        """Write nothing from now on: another process of the run does."""
        self._gate.mute()

    def path_for(self, *parts: str) -> Path:
        return (self.files.path if self.is_muted else self.files.claim)(*parts)

    def position(self) -> dict[str, Any] | None:
        return None if self.is_muted else {"loger": self.loger.position(), "watcher": self.watcher.position()}

    def clear(self) -> None:
        self.close()
        self.store.clear()
        self.files.clear()
        self._token = None

    def take(self, is_new: bool) -> None:
        self._token = uuid.uuid4().hex
        self.files.write(self._token.encode(), *_OWNER)
        self._gate.open(write_held=is_new)

    def rewind(self, logs: dict[str, Any]) -> None:
        if not self.is_muted:
            self.loger.rewind(logs["loger"])
            self.watcher.rewind(logs["watcher"])

    def close(self) -> None:
        self.watcher.close()
        self.loger.close()
