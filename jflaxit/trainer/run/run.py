"""The life of one run: starting or resuming it, its epochs, and leaving it so that nothing is lost."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.snapshot import load_arrays
from jflaxit.checkpoint.store import name_for
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.errors import CheckpointError, ConfigError, JflaxitError
from jflaxit.model import Model
from jflaxit.model.weights import point_parts
from jflaxit.monitor import Progress
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find, models_of
from jflaxit.trainer.run.folder import Folder
from jflaxit.trainer.run.interrupts import Interrupted, Interrupts
from jflaxit.trainer.run.journal import Journal, Means
from jflaxit.trainer.run.saving import Saving
from jflaxit.trainer.run.state import RunState


class Run:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.folder = Folder(trainer.logdir)
        self.journal = Journal(trainer)
        self.state = RunState(trainer, self.journal)
        self.saving = Saving(self.folder.store)
        self._interrupts = Interrupts()
        self.is_live = self.is_quiet = False
        self._ended_well = True
        #: This epoch's results by tag, and the step at which its training began.
        self._results: dict[str, dict[str, float]] = {}
        self._first_step = 0
        #: While an evaluation is under way, what its inner calls have returned, by tag.
        self.evaluations: dict[str, Any] | None = None
        self._must_save = self._has_looped = False
        self._midway: Snapshot | None = None

    @contextmanager
    def session(self, resume: bool, overwrite: bool) -> Iterator[None]:
        if resume and overwrite:
            raise ConfigError(
                "Pass resume=True to go on with a run or overwrite=True to replace it, not both."
            )
        if not (resume or overwrite):
            self.folder.refuse_other_run()
        with self._interrupts.deferred(), self.folder.files.lock():
            is_new = self._open(resume, overwrite)
            self.is_live, self._ended_well = True, False
            progress = Progress(self._trainer.nepochs, self.state.position.epochs_done + 1)
            self.journal.progress = None if self.is_quiet else progress
            self.saving.restart_clock()
            try:
                yield
                self.saving.store.wait()
                self._ended_well = True
            except BaseException as error:
                self._rescue(error, is_new)
                raise
            finally:
                progress.close()
                self.is_live, self.journal.progress = False, None
                self.folder.close()

    def _open(self, resume: bool, overwrite: bool) -> bool:
        """Take the logdir, and return whether the run starts from nothing."""
        _ = self.state.attributes
        snapshot = None
        if self.folder.is_mine and self._ended_well:
            return False
        if self.folder.is_mine and not (resume or overwrite):
            if self.saving.latest is None or self.saving.latest.state["step"] == self._trainer.step:
                self._midway = self.saving.latest if self.state.position.batches_done else None
                return False
            resume = True  # The failed call got past its last resumable point, so return to that.
        if resume:
            snapshot = self.saving.read_newest(self.state.restore)
        elif not overwrite:
            self.folder.refuse_other_run()
        if snapshot is None:
            self.folder.clear()
            self.saving = Saving(self.folder.store)
        else:
            self.saving.store.remove_unfinished()
            self.folder.rewind(snapshot.state["logs"])
            self._midway = snapshot if self.state.position.batches_done else None
        self.folder.take(is_new=snapshot is None)
        return snapshot is None

    def _rescue(self, error: BaseException, is_new: bool) -> None:
        """Save the last resumable point of a run that is failing, without hiding why it fails."""
        self.journal.restart()
        try:
            self.saving.store.wait()
            self.saving.save(self._trainer.keep_last)
            self.saving.store.wait()
        except JflaxitError as failure:
            if isinstance(error, Interrupted):
                raise
            error.add_note(str(failure))
        else:
            if isinstance(error, Interrupted) and self.saving.latest:
                step = self.saving.latest.state["step"]
                print(
                    f"Interrupted. Saved at step {step}: go on with resume=True or --resume.", file=sys.stderr
                )
        if is_new and not self._trainer.step:
            self.folder.clear()  # Nothing was learnt, so the corrected program should find the logdir free.

    def open_for_stage(self) -> None:
        """Take the logdir for a stage that is called outside `train()`."""
        if not self.is_live and not self.folder.is_mine:
            with self.folder.files.lock():
                self._open(resume=False, overwrite=False)

    @property
    def may_log(self) -> bool:
        return self.is_live or not self.folder.holds_other_run

    def begin_epoch(self) -> bool:
        """Whether there is another epoch. If so, the trainer and its loaders are now at that epoch."""
        trainer, position = self._trainer, self.state.position
        if position.epochs_done >= trainer.nepochs or self.state.best.stale >= (trainer.patience or math.inf):
            return False
        trainer.current_epoch = position.epochs_done + 1
        if self._midway is None:
            position.batches_done, self.journal.totals = 0, {}
        self._first_step, self._results = trainer.step - position.batches_done, {}
        self._has_looped = False
        loaders = list(find(trainer, DataLoader).values())
        for data in find(trainer, DataLoadersFactory).values():
            loaders += [data.loader_train, data.loader_valid, data.loader_test]
        for loader in loaders:
            if isinstance(loader, DataLoader):
                loader.seek(position.epochs_done)
        if self.journal.progress:
            self.journal.progress.start_epoch(
                trainer.current_epoch,
                trainer._data.nsteps_train if trainer._data else None,
                position.batches_done,
            )
        return True

    def train_on(self, step: Callable[[Any], None], loader: Any) -> None:
        """The built-in loop over an epoch's batches, from any of which the run can be resumed."""
        trainer = self._trainer
        if self._midway is not None:
            # An override of train_epoch has just repeated whatever it does before calling the built-in one.
            midway, self._midway = self._midway, None
            self.state.restore(midway, "The checkpoint")
            self.folder.rewind(midway.state["logs"])
            loader.seek(self.state.position.epochs_done, self.state.position.batches_done)
        position = self.state.position
        is_resumable = (
            self.is_live
            and isinstance(loader, DataLoader)
            and trainer.step == self._first_step + position.batches_done
            and not self._has_looped
        )
        self._has_looped = True
        optimizers = find(trainer, Optimizer).values()

        def between(is_last: bool = False) -> int | None:
            self.reach_step(trainer.step)
            self.journal.poll()
            if is_resumable and trainer.step > self._first_step + position.batches_done:
                is_due = self.saving.is_due(trainer.save_every)
                if is_last or is_due or self._interrupts.received:
                    self.journal.flush()
                    position.batches_done = trainer.step - self._first_step
                    self.saving.note(self.state.capture())
                if is_due:
                    self.saving.save(trainer.keep_last)
            self.stop_if_interrupted()
            changes = filter(None, (opt.next_change(trainer.step) for opt in optimizers))
            return min((change - trainer.step for change in changes), default=None)

        trainer._engine.run(step, loader, between)
        between(is_last=True)

    def reach_step(self, step: int) -> None:
        """Apply the changes of rate that are due now that `step` has finished."""
        trainer, position = self._trainer, self.state.position
        if step <= position.rates_step:
            return
        for name, opt in self._step_optimizers.items():
            reached = position.rates_step
            while (change := opt.next_change(reached)) is not None and change <= step:
                opt.reach("step", reached := change)
                trainer.loger.regist_config(name, opt.configure, change, trainer.current_epoch)
        position.rates_step = step

    @property
    def _step_optimizers(self) -> dict[str, Optimizer]:
        return {
            name: opt for name, opt in find(self._trainer, Optimizer).items() if opt.position_type == "step"
        }

    def stop_if_interrupted(self) -> None:
        if self._interrupts.received:
            raise Interrupted

    def stop_if_nothing_is_lost(self) -> None:
        if self.saving.latest is not None and self.saving.latest.state["step"] == self._trainer.step:
            self.stop_if_interrupted()

    def rows_of(self, tag: str) -> int:
        return self.folder.loger.position()["tables"].get(f"{tag}.csv", (0, 0))[1]

    def log_results(self, tag: str, metrics: Mapping[str, Any], is_written: bool) -> None:
        trainer = self._trainer
        self._results[tag] = {key: float(value) for key, value in metrics.items()}
        if not is_written:
            trainer.loger.write(trainer.step, trainer.current_epoch, self._results[tag], tag)
            trainer.watcher.scalars(self._results[tag], trainer.step, tag)

    def pin(self, name: str, model: Model) -> None:
        """Write a model's weights, and have this epoch's checkpoint written and kept for good."""
        files, epoch = self.folder.files, self._trainer.current_epoch
        model.save_weights(files.claim(*point_parts(name, epoch)))
        self.state.position.pinned.append(name_for(self._trainer.step, self._trainer.current_epoch))
        self._must_save = True

    def end_epoch(self) -> None:
        trainer, position = self._trainer, self.state.position
        if self._midway is not None:
            raise CheckpointError(
                "The checkpoint is from the middle of the built-in train_epoch, which this trainer no longer "
                "calls. Finish that epoch with the program that began it."
            )
        results = {tag: Means(totals).result() for tag, totals in self.journal.totals.items()} | self._results
        for tag in trainer.history | results:
            curves, metrics = trainer.history.setdefault(tag, {}), results.get(tag, {})
            for key in [*curves, *(key for key in metrics if key not in curves)]:
                curves.setdefault(key, [math.nan] * position.epochs_done).append(metrics.get(key, math.nan))
        position.epochs_done, position.batches_done, self.journal.totals = trainer.current_epoch, 0, {}
        name = name_for(trainer.step, position.epochs_done)
        is_best = self.state.best.consider(trainer, results.get("Valid", {}), name)
        self.saving.note(self.state.capture(), is_best)
        if self._must_save or self.saving.is_due(trainer.save_every):
            self._must_save = False
            self.saving.save(trainer.keep_last)
        if self.journal.progress:
            self.journal.progress.end_epoch(
                {f"{tag}/{k}": v for tag, row in results.items() for k, v in row.items()}
            )
        self.stop_if_interrupted()

    def load_best(self) -> None:
        store = self.saving.store
        name = self.state.best.checkpoint
        if name is None and (names := store.names()):
            name = store.read(names[-1]).state["best"]["checkpoint"]
        if name is None:
            raise CheckpointError(
                f"{store.folder} has no best epoch. Train first, with monitor= naming a validation metric."
            )
        models = models_of(self._trainer)
        arrays = {
            key: array for key, array in store.read(name).arrays.items() if key.partition("/")[0] in models
        }
        load_arrays(models, arrays, f"The checkpoint {store.folder / name}")
