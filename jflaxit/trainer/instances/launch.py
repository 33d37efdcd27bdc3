"""What the starters share: choosing a logdir, and training or debugging."""

import os
from datetime import datetime
from pathlib import Path

from jflaxit.errors import ConfigError
from jflaxit.trainer.base import SupTrainer


def choose_logdir(logdir: str | os.PathLike | None, name: str, resume: bool) -> str | os.PathLike:
    """The given logdir; else the newest run of this name under log/ to resume, or a new folder there."""
    if logdir is not None:
        return logdir
    earlier = sorted(Path("log").glob(f"{name}-[0-9]*"))
    if resume and earlier:
        return earlier[-1]
    return Path("log", f"{name}-{datetime.now():%Y%m%d-%H%M%S-%f}")


def launch[Trainer: SupTrainer](trainer: Trainer, run_type: str, resume: bool, overwrite: bool) -> Trainer:
    if run_type == "train":
        trainer.train(resume=resume, overwrite=overwrite)
    elif run_type == "debug":
        trainer.debug()
    else:
        raise ConfigError(f'run_type must be "train" or "debug", got {run_type!r}.')
    return trainer
