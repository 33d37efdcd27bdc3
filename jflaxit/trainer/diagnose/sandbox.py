"""Lets a trainer run on a few batches in a temporary logdir, and then undoes all of it."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.collate import take_rows
from jflaxit.dataset.factory import SPLITS
from jflaxit.dataset.sources import OneShot
from jflaxit.engine import Batch, Emitted, Tag, restored_afterwards
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find
from jflaxit.trainer.run.journal import Columns
from jflaxit.trainer.temporarily import temporarily

_SAMPLES_IN_A_PEEK = 16


def first_batches(loader: DataLoader, count: int) -> Iterator[Any]:
    """Up to `count` batches. The loader stays where it is, and a generator loses no sample."""
    if isinstance(loader.source, OneShot):
        size = loader.batch_size or _SAMPLES_IN_A_PEEK
        samples = loader.peek(count * size)
        for start in range(0, Batch(samples).samples, size):
            yield take_rows(samples, lambda _, start=start: slice(start, start + size))  # type: ignore[misc]
        return
    position = loader.state_dict()
    try:
        loader.seek(0)
        with closing(iter(loader)) as batches:  # type: ignore[type-var]
            yield from itertools.islice(batches, count)
    finally:
        loader.load_state_dict(position)


@contextmanager
def sandbox(trainer: Any, batches_for: Callable[[str, DataLoader], list]) -> Iterator[list[Emitted]]:
    """Yields the list that the records of all training steps go to."""
    with ExitStack() as undo:
        undo.enter_context(restored_afterwards(trainer))
        undo.enter_context(temporarily(trainer))
        for data in find(trainer, DataLoadersFactory).values():
            loaders = {f"loader_{split}": getattr(data, f"loader_{split}") for split in SPLITS}
            few = {
                split: DataLoader(batches_for(split, loader), batch_size=None)
                for split, loader in loaders.items()
                if loader
            }
            undo.enter_context(temporarily(data, **few, _previews={}))
        for loader in find(trainer, DataLoader).values():
            short = DataLoader(batches_for("loader_train", loader), batch_size=None)
            undo.enter_context(temporarily(loader, **vars(short)))
        for opt in find(trainer, Optimizer).values():
            undo.enter_context(temporarily(opt))
        trainer.logdir = undo.enter_context(tempfile.TemporaryDirectory(prefix="jflaxit-trial-"))
        trainer._build_machinery()
        run, records = trainer._run, list[Emitted]()
        undo.callback(run.state.restore, run.state.capture(everything=True), "The trainer's state")
        run.is_quiet, run.journal.copy_to = True, records
        run.state.position.epochs_done, run.state.position.rates_step = trainer.current_epoch, trainer.step
        yield records


def fetched(records: list[Emitted]) -> Iterator[tuple[int, Tag, dict[str, Any]]]:
    """(step, tag, values) in the order in which the steps made them."""
    for emitted in records:
        columns: list[tuple[Tag, Columns]] = emitted.fetch()
        for row in range(emitted.steps):
            for tag, values in columns:
                yield emitted.first_tick + row, tag, {key: column[row] for key, column in values.items()}
