"""From what a `train_func` returned to the results of its run."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jflaxit.errors import ConfigError
from jflaxit.parallel.identity import shown
from jflaxit.parallel.member import Member
from jflaxit.parallel.record import Record


def complete(returned: Any, member: Member, record: Record) -> None:
    """Train what is still to be trained, and put the results in the record."""
    trainer = member.trained.get(member.logdir, [None])[0]
    if callable(getattr(returned, "train", None)) and hasattr(returned, "logdir"):
        trainer, returned = returned, None
        _train(trainer, member)
    results = {}
    if trainer is not None:
        results, record.step = _trainer_results(trainer), int(trainer.step)
        curves = {f"{tag}/{key}" for tag, keys in trainer.history.items() for key in keys}
        record.curves = [key for key in results if key in curves or key.startswith("Test/")]
    if isinstance(returned, Mapping):
        results |= dict(_flattened(returned))
    elif _is_number(returned):
        results["result"] = shown(returned)
    elif returned is not None and not member.trained:
        raise ConfigError(
            f"train_func returned a {type(returned).__name__} and trained nothing. It should return a "
            "trainer, a dict of results, a number or None."
        )
    record.results = results


def _train(trainer: Any, member: Member) -> None:
    folder = member.folder_of(trainer)
    if folder is None:
        raise ConfigError(
            f"The trainer logs in {trainer.logdir}, where it could resume another run. "
            'Give it params["logdir"].'
        )
    earlier, nepochs = member.trained.get(folder, (None, 0))
    if earlier is not trainer or nepochs != trainer.nepochs:
        trainer.train(resume=True)


def _trainer_results(trainer: Any) -> dict[str, Any]:
    history, best = trainer.history, trainer.best
    results = {} if best.score is None else {f"Best/{best.metric}": best.score, "Best/epoch": best.epoch}
    results |= dict(_flattened({"Valid": history.get("Valid", {})}))
    # The history has a value for each epoch, and the test comes after them.
    if (tests := Path(trainer.logdir).expanduser() / "Test.csv").is_file():
        with open(tests, newline="", encoding="utf-8") as file:
            for row in list(csv.DictReader(file))[-1:]:
                for key, cell in list(row.items())[2:]:
                    with suppress(ValueError):  # An empty cell, or text.
                        results[f"Test/{key}"] = float(cell)
    return results | dict(_flattened(history)) | {"current_epoch": trainer.current_epoch}


def _flattened(results: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys become `outer/inner`. Of a history's curves, the last value counts."""
    for key, value in results.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            is_curve = prefix and isinstance(value, list) and value and _is_number(value[-1])
            yield f"{prefix}{key}", shown(value[-1] if is_curve else value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "dtype") and np.ndim(value) == 0)
