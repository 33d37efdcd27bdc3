"""The epochs of a run: where each begins, what happens between its steps, and what it leaves."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from jflaxit.checkpoint.store import name_for
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.loader import run_epoch
from jflaxit.errors import CheckpointError
from jflaxit.model import Model
from jflaxit.model.weights import point_parts
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find
from jflaxit.trainer.run.interrupts import Interrupted
from jflaxit.trainer.run.journal import Means
from jflaxit.trainer.run.occasional import Occasional
from jflaxit.trainer.run.same_data import order_of, require_same_order
from jflaxit.trainer.run.session import Session
from jflaxit.trainer.run.shards import batches_for

# Several processes must save and stop at the same step. Asking each other makes the devices wait.
_STEPS_BETWEEN_AGREEMENTS = 16


class Run(Session):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.occasional = Occasional()
        #: For each evaluation under way, by tag, what its inner calls have returned.
        self.evaluations: dict[str, Any] = {}
        #: This epoch's results by tag, and the step at which its training began.
        self._results: dict[str, dict[str, float]] = {}
        self._first_step = 0
        #: Whether a loop of the user's own has taken a step in the training under way.
        self.has_own_steps = False
        self._must_save = self._has_looped = self._is_best = False

    def begin_epoch(self) -> bool:
        """Whether there is another epoch. If so, the trainer and its loaders are now at that epoch."""
        trainer, position = self._trainer, self.state.position
        if position.epochs_done >= trainer.nepochs:
            return False
        if (best := self.state.best).must_stop(trainer):
            if self.journal.progress:
                print(f"Stopping early: {best.summary}.")
            return False
        trainer.current_epoch = position.epochs_done + 1
        if self._midway is None:
            position.batches_done, self.journal.totals = 0, {}
        self._first_step, self._results = trainer.step - position.batches_done, {}
        self._has_looped = False
        run_epoch.set(position.epochs_done)
        loaders: list[Any] = list(find(trainer, DataLoader).values())
        for data in find(trainer, DataLoadersFactory).values():
            loaders += [data.loader_train, data.loader_valid, data.loader_test]
        for loader in loaders:
            if isinstance(loader, DataLoader):
                loader._join_run()
        if self.journal.progress:
            self.journal.progress.start_epoch(
                trainer.current_epoch,
                trainer._data.nsteps_train if trainer._data else None,
                position.batches_done,
            )
        return True

    def train_on(self, step: Callable[[Any], None], data: DataLoadersFactory) -> None:
        """The built-in loop over an epoch's batches, from any of which the run can be resumed."""
        trainer = self._trainer
        self.state.require_replacements()
        if self._midway is not None:
            # An override of train_epoch has just repeated whatever it does before calling the built-in one.
            midway, self._midway = self._midway, None
            self.state.restore(midway, "The checkpoint", lasting=False)
            self.folder.rewind(midway.state["logs"])
            require_same_order(trainer, self.state.position.order)
            data.loader_train.seek(self.state.position.epochs_done, self.state.position.batches_done)
        position, loader = self.state.position, data.loader_train
        is_resumable = (
            self.is_live
            and isinstance(loader, DataLoader)
            and trainer.step == self._first_step + position.batches_done
            and not self._has_looped
        )
        if is_resumable:
            position.order = order_of(trainer)
        self._has_looped = True
        optimizers = self._step_optimizers

        def between(is_last: bool = False) -> int | None:
            self.reach_step(trainer.step, optimizers)
            is_due, must_stop = self._look_up(is_last)
            has_moved = trainer.step > self._first_step + position.batches_done
            if is_resumable and has_moved and (is_last or is_due or must_stop):
                self.journal.flush()
                position.batches_done = trainer.step - self._first_step
                self.note_point()
                if is_due:
                    self.save()
            if must_stop:
                raise Interrupted
            changes = filter(None, (opt.next_change(trainer.step) for opt in optimizers.values()))
            return min((change - trainer.step for change in changes), default=None)

        trainer._engine.run(step, batches_for(trainer._engine.placement, loader), between)
        between(is_last=True)

    def _look_up(self, is_certain: bool = False) -> tuple[bool, bool]:
        """Log what is ready, and return whether a save is due and whether the run must stop."""
        team = self._trainer._engine.team
        if team.size == 1:
            self.journal.poll()
        elif is_certain or self._trainer.step % _STEPS_BETWEEN_AGREEMENTS == 0:
            self.journal.flush()
        else:
            return False, False
        is_due = not team.rank and self.saving.is_due(self._trainer.save_every)
        due, signal = team.maximum(is_due, self._interrupts.received or 0)
        self._interrupts.received = self._interrupts.received or signal
        return bool(due), bool(signal)

    def before_own_step(self) -> None:
        """What the built-in loop does between steps, for a loop of the user's own."""
        self.has_own_steps = True
        self.state.require_replacements()
        self.reach_step(self._trainer.step - 1)
        if self._look_up()[1]:
            raise Interrupted

    def reach_step(self, step: int, optimizers: dict[str, Optimizer] | None = None) -> None:
        """Apply the changes of rate that are due now that `step` has finished."""
        trainer, position = self._trainer, self.state.position
        if step <= position.rates_step:
            return
        for name, opt in (self._step_optimizers if optimizers is None else optimizers).items():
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

    def stop_if_nothing_is_lost(self) -> None:
        latest = self.saving.latest
        is_safe = latest is not None and latest.state["step"] == self._trainer.step
        if self._interrupts.received and is_safe and self.team.size == 1:
            raise Interrupted

    def log_results(
        self, tag: str, metrics: Mapping[str, Any], row: Mapping[str, Any], is_logged: bool
    ) -> None:
        """`row` is what the user's stage has written to the CSV itself."""
        trainer = self._trainer
        numbers = {k: float(v) for k, v in metrics.items() if not (is_logged and isinstance(v, str))}
        beside = {k: float(v) for k, v in row.items() if k not in numbers and not isinstance(v, str)}
        self._results[tag] = numbers | beside
        if not is_logged:
            trainer.loger.write(trainer.step, trainer.current_epoch, numbers, tag)
            trainer.watcher.scalars(numbers, trainer.step, tag)

    def pin(self, name: str, model: Model) -> None:
        """Write a model's weights, and have this epoch's checkpoint written and kept for good."""
        model.save_weights(self.folder.path_for(*point_parts(name, self._trainer.current_epoch)))
        self.state.position.pinned.append(name_for(self._trainer.step, self._trainer.current_epoch))
        self._must_save = True

    def note_results(self) -> None:
        """Add the epoch's metrics to the history, and compare them with the best."""
        trainer, state = self._trainer, self.state
        self._results = {
            tag: Means(totals).result() for tag, totals in self.journal.totals.items()
        } | self._results
        for tag in state.history | self._results:
            curves, metrics = state.history.setdefault(tag, {}), self._results.get(tag, {})
            for key in curves | metrics:
                curves.setdefault(key, [math.nan] * state.position.epochs_done).append(
                    metrics.get(key, math.nan)
                )
        name = name_for(trainer.step, trainer.current_epoch)
        self._is_best = state.best.consider(trainer, self._results.get("Valid", {}), name)

    def end_epoch(self) -> None:
        trainer, position = self._trainer, self.state.position
        if self._midway is not None:
            raise CheckpointError(
                "The checkpoint is from the middle of the built-in train_epoch, which this trainer no longer "
                "calls. Finish that epoch with the program that began it."
            )
        position.epochs_done, position.batches_done, self.journal.totals = trainer.current_epoch, 0, {}
        if position.epochs_done >= trainer.nepochs or self.state.best.must_stop(trainer):
            # Before the checkpoint, since a resume takes back what is logged after it.
            with trainer._evaluating():
                self.occasional.catch_up()
                trainer._watch_last_epoch()
        self.note_point(self._is_best)
        is_due, must_stop = self._look_up(is_certain=True)
        if is_due or self._must_save:
            self._must_save = False
            self.save()
        if self.journal.progress:
            self.journal.progress.end_epoch(
                {f"{tag}/{k}": v for tag, row in self._results.items() for k, v in row.items()}
            )
        if must_stop:
            raise Interrupted
