"""What a trainer needs to know when its process is one run of a sweep."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jflaxit.errors import ConfigError


@dataclass
class Member:
    """The run that this process is."""

    logdir: Path
    hparams: dict[str, Any]
    #: The trainers that have called `train()`, by folder, each with its `nepochs` at the last call.
    trained: dict[Path, tuple[Any, int]] = field(default_factory=dict)

    def folder_of(self, trainer: Any) -> Path | None:
        """Where the trainer logs, if that is the run's logdir or a folder in it."""
        folder = Path(trainer.logdir).expanduser().resolve()
        return folder if folder.is_relative_to(self.logdir) else None


_member: Member | None = None


def become_member(logdir: Path, hparams: dict[str, Any]) -> Member:
    global _member
    _member = Member(logdir.resolve(), hparams)
    return _member


def join_sweep(trainer: Any) -> bool:
    """Tell the sweep, if there is one, that `trainer` trains. Returns whether it should resume.

    What the first trainer finds in its folder is from an earlier attempt at the same parameters.
    """
    if _member is None:
        return False
    if (folder := _member.folder_of(trainer)) is None:
        raise ConfigError(
            f"The trainer logs in {trainer.logdir}, where it could resume another run. "
            'Give it params["logdir"].'
        )
    is_first = folder not in _member.trained
    _member.trained[folder] = trainer, trainer.nepochs
    return is_first


def swept_hparams(trainer: Any) -> dict[str, Any]:
    """The trainer's row on the HParams page if it is a run of a sweep, which then names the columns."""
    return _member.hparams if _member and _member.folder_of(trainer) else {}
