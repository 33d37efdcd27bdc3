"""From what a `train_func` returned to the results of its run."""

import csv
import operator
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
    trainers = {folder: each for folder, (each, _) in member.trained.items()}
    trainer = trainers.get(member.logdir, next(iter(trainers.values())) if len(trainers) == 1 else None)
    if callable(getattr(returned, "train", None)) and hasattr(returned, "logdir"):
        trainer, returned = returned, None
        _train(trainer, member)
    results = {}
    if trainer is not None:
        results, record.step = _trainer_results(trainer), int(trainer.step)
        curves = {f"{tag}/{key}" for tag, keys in trainer.history.items() for key in keys}
        record.curves = [key for key in results if key in curves or key.startswith("Test/")]
    if isinstance(returned, Mapping):
        results |= dict(_flattened(returned, [each.history for each in trainers.values()]))
    elif _is_number(returned) or (isinstance(returned, tuple | list) and all(map(_is_number, returned))):
        results["result"] = shown(returned)
    elif returned is not None and not member.trained:
        raise ConfigError(
            f"train_func returned a {type(returned).__name__} and trained nothing. It should return a "
            "trainer, a dict of results, a number or None."
        )
    record.results = results


def _train(trainer: Any, member: Member) -> None:
    earlier, nepochs = member.trained.get(member.folder_of(trainer) or Path(), (None, 0))
    if earlier is not trainer or nepochs != trainer.nepochs:
        trainer.train(resume=True)


def _trainer_results(trainer: Any) -> dict[str, Any]:
    history, best = trainer.history, trainer.best
    results = {} if best.score is None else {f"Best/{best.metric}": best.score, "Best/epoch": best.epoch}
    results |= dict(_flattened({"Valid": history.get("Valid", {})}, [history]))
    # The history has a value for each epoch, and the test comes after them.
    if (tests := Path(trainer.logdir).expanduser() / "Test.csv").is_file():
        with open(tests, newline="", encoding="utf-8") as file:
            for row in list(csv.DictReader(file))[-1:]:
                for key, cell in list(row.items())[2:]:
                    with suppress(ValueError):  # An empty cell, or text.
                        results[f"Test/{key}"] = float(cell)
    return results | dict(_flattened(history, [history])) | {"current_epoch": trainer.current_epoch}


def _flattened(
    results: Mapping[Any, Any], histories: list[Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Nested keys become `outer/inner`. Of a history's curves, the last value counts."""
    for key, value in results.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, histories, f"{prefix}{key}/")
        else:
            curves = (curve for history in histories for keys in history.values() for curve in keys.values())
            is_curve = prefix and isinstance(value, list) and any(_is_copy(value, curve) for curve in curves)
            yield f"{prefix}{key}", shown(value[-1] if is_curve else value)


def _is_copy(values: list, curve: list) -> bool:
    return len(values) == len(curve) > 0 and all(map(operator.is_, values, curve, strict=True))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "dtype") and np.ndim(value) == 0)
