"""What a sweep keeps in a run's logdir: whose folder it is, and how far the run has come."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from jflaxit.errors import LogdirError
from jflaxit.logdir import RunFolder

OUTPUT = "output.log"
_FILE = "sweep_run.json"


@dataclass
class Record:
    #: The digest of the parameters, and the parameters for people.
    digest: str
    params: dict[str, Any]
    #: Which `train_func` ran, and the digest of its code.
    function: str
    code: str
    #: Or "interrupted", "failed", "finished". A run that is under way is pending.
    status: str = "pending"
    results: dict[str, Any] = field(default_factory=dict)
    #: The results for which the trainer has logged a curve.
    curves: list[str] = field(default_factory=list)
    step: int = 0
    seconds: float = 0.0
    error: str = ""
    traceback: str = ""
    is_on_tensorboard: bool = False

    @classmethod
    def read(cls, logdir: Path) -> Self | None:
        try:
            return cls(**json.loads((logdir / _FILE).read_bytes()))
        except FileNotFoundError, NotADirectoryError:
            return None
        except (ValueError, TypeError) as error:
            raise LogdirError(
                f"{logdir / _FILE} is damaged ({error}). Delete its folder to train that run again."
            ) from error

    def write(self, logdir: Path) -> None:
        # Not claimed, so it outlasts a trainer that clears its logdir.
        with RunFolder(logdir).replacing(logdir / _FILE) as file:
            file.write(json.dumps(asdict(self), indent=1).encode())
            file.flush()
            os.fsync(file.fileno())


def prepare_logdir(logdir: Path, record: Record, clear: bool) -> None:
    """Make the folder this run's. With `clear`, first remove what trainers wrote in it, and nothing else."""
    with RunFolder(logdir).lock():
        if clear:
            # First, so that a kill cannot leave old checkpoints under a record that would resume them.
            Record("being replaced", {}, record.function, record.code).write(logdir)
            for folder, _, _ in os.walk(logdir):
                _clear(RunFolder(folder))
            (logdir / OUTPUT).unlink(missing_ok=True)
        record.write(logdir)


def _clear(folder: RunFolder) -> None:
    if not folder.holds_run:
        return
    if folder.path("checkpoint").is_dir():
        from jflaxit.checkpoint import Store

        Store(folder.path("checkpoint")).clear()
    folder.clear()


def check_logdir(logdir: Path, earlier: Record | None, wanted: Record, any_function: bool) -> None:
    """Refuse a folder whose contents would be mistaken for this run's."""
    ways_out = "Choose another logdir, or replace every run of this sweep with train(overwrite=True)."
    if earlier is None:
        if any(RunFolder(folder).holds_run for folder, _, _ in os.walk(logdir)):
            raise LogdirError(f"{logdir} holds a run that no sweep started. {ways_out}")
    elif earlier.digest != wanted.digest:
        raise LogdirError(
            f"{logdir} holds a run with other parameters: {earlier.params}, not {wanted.params}. {ways_out}"
        )
    elif earlier.function != wanted.function and not any_function:
        raise LogdirError(
            f"{logdir} holds a run of {earlier.function}, and this sweep calls {wanted.function}. "
            f"If it is the same experiment, go on with train(resume=True). {ways_out}"
        )
