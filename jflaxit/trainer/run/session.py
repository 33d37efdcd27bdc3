"""One call of `train()`: starting or resuming the run, and leaving it so that nothing is lost."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.snapshot import load_arrays, with_present_averages
from jflaxit.dataset.loader import run_epoch
from jflaxit.distributed import Team
from jflaxit.errors import CheckpointError, ConfigError, DataError, DivergedError, JflaxitError
from jflaxit.logdir import BEGUN, ENDED
from jflaxit.monitor import Progress
from jflaxit.trainer.parts import align_averages, models_of
from jflaxit.trainer.run.attributes import PREFIX
from jflaxit.trainer.run.best import Best
from jflaxit.trainer.run.folder import Folder
from jflaxit.trainer.run.interrupts import Interrupted, Interrupts
from jflaxit.trainer.run.journal import FailedCheck, Journal
from jflaxit.trainer.run.same_data import require_same_data
from jflaxit.trainer.run.saving import Saving, name_of
from jflaxit.trainer.run.state import RunState

# How a session begins, if not from the checkpoint of some name.
_ANEW, _FROM_MEMORY = "anew", "from memory"


class Session:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.folder = Folder(trainer.logdir)
        self.journal = Journal(trainer)
        self.state = RunState(trainer, self.journal, self.folder)
        self.saving = Saving(self.folder.store)
        self.is_live = self.is_quiet = False
        self._interrupts = Interrupts()
        #: The trainer as this call of `train()` found it, without its models' and optimizers' arrays.
        self._start = Snapshot()
        #: Where a run that fails returns to.
        self._last_point = Snapshot()
        #: After a failure, where the logs must be cut before the run goes on; and whether steps are unsaved.
        self._logs_to_cut: dict[str, Any] | None = None
        self._is_ahead = self._has_loaded_best = False
        #: The snapshot that the run was resumed from, until its unfinished epoch has been taken up.
        self._midway: Snapshot | None = None

    @property
    def team(self) -> Team:
        return self._trainer._engine.placement.team

    @contextmanager
    def session(self, resume: bool, overwrite: bool) -> Iterator[None]:
        if resume and overwrite:
            raise ConfigError(
                "Pass resume=True to go on with a run or overwrite=True to replace it, not both."
            )
        if overwrite and self._trainer.step and self.folder.is_mine:
            raise ConfigError(
                f"This trainer is at step {self._trainer.step} of the run in its logdir. To go on, leave out "
                "overwrite=True. To start again, build the network, optimizer and trainer anew."
            )
        self.team.exit_at_once_if_uncaught()
        with self._interrupts.deferred(), ExitStack() as held:
            is_new = self._open(resume, overwrite, held)
            held.callback(self.folder.close)
            held.enter_context(run_epoch.set(self.state.position.epochs_done))
            if not self.is_quiet and not self.team.rank:
                self.journal.progress = Progress(self._trainer.nepochs)
                held.callback(self.journal.progress.close)
            self.is_live = True
            self.saving.restart_clock()
            try:
                yield
                self.saving.store.wait()
                self.team.wait_for_all()
                self._mark(ENDED)
            except BaseException as error:
                self._rescue(error, is_new)
                raise
            finally:
                self.is_live, self.journal.progress = False, None

    def _open(self, resume: bool, overwrite: bool, held: ExitStack) -> bool:
        """Take the logdir, and return whether the run starts from nothing."""
        align_averages(self._trainer)
        self.state.attributes.save(Snapshot())  # Refuses what cannot be saved, before any file changes.
        start = self.team.leader_decides(lambda: self._take_folder(resume, overwrite, held))
        if self.team.rank:
            self.folder.mute()
            if start not in (_ANEW, _FROM_MEMORY):
                self.saving.latest = self.folder.store.read(start)
                self.state.restore(self.saving.latest, f"The checkpoint {start}")
        self._logs_to_cut, self._is_ahead, self._has_loaded_best = None, False, False
        self._mark(BEGUN)
        point = self._last_point = self.state.capture(everything=True)
        self._start = Snapshot({k: v for k, v in point.arrays.items() if k.startswith(PREFIX)}, point.state)
        self._midway = point if self.state.position.batches_done else None
        return start == _ANEW

    def _mark(self, event: bytes) -> None:
        if not self.folder.is_muted:
            self.folder.files.mark(event)

    def _take_folder(self, resume: bool, overwrite: bool, held: ExitStack) -> str:
        if Path(self._trainer.logdir) != Path(self.folder.logdir):
            raise ConfigError(
                f"This trainer was built for the logdir {self.folder.logdir}, and cannot move to "
                f"{self._trainer.logdir}. Pass that to the constructor of a new one."
            )
        self.folder.refuse_partial_copy()
        if not (resume or overwrite):
            self.folder.refuse_other_run()
        held.enter_context(self.folder.files.lock())
        if self.folder.is_mine and not (resume and self._is_ahead and self.folder.store.names()):
            if self._logs_to_cut:
                self.folder.rewind(self._logs_to_cut)
            return _FROM_MEMORY
        snapshot = self.saving.read_newest(self._go_on_from) if resume else None
        if snapshot is None:
            if resume:
                self.folder.refuse_run_without_checkpoints()
            elif not overwrite:
                self.folder.refuse_other_run()  # Once more, now that no other run can begin.
            self.folder.clear()
            self.saving = Saving(self.folder.store)
        else:
            self.saving.store.remove_unfinished()
            self.folder.rewind(snapshot.state["logs"])
        self.folder.take(is_new=snapshot is None)
        return _ANEW if snapshot is None else name_of(snapshot)

    def _go_on_from(self, snapshot: Snapshot, source: str) -> None:
        position, nepochs = snapshot.state["position"], self._trainer.nepochs
        if (reached := position["epochs_done"] + bool(position["batches_done"])) > nepochs:
            raise CheckpointError(
                f"{source} is from epoch {reached}, but nepochs is {nepochs}. Raise that or --epochs. If "
                "the program changes something between calls of train(), it would now do so twice: make that "
                "change in _change_lr, by self.current_epoch, and call train() once."
            )
        if self._has_loaded_best:
            raise CheckpointError(
                "A resume would replace the weights that load_best() has loaded. To go on from those, resume "
                "first; then call load_best(), raise nepochs and call train()."
            )
        best = Best(**snapshot.state["best"])
        is_over = position["epochs_done"] >= nepochs or best.must_stop(self._trainer)
        require_same_data(self._trainer, snapshot, source, will_train=not is_over)
        self.state.restore(snapshot, source)

    def note_point(self, is_best: bool = False) -> None:
        """The run can be resumed from here."""
        point = self.state.capture()
        self.saving.note(point, is_best)
        self._last_point = point

    @property
    def has_trained_nothing(self) -> bool:
        return self._start.state["step"] == self._trainer.step

    def save(self) -> None:
        """Start writing the last resumable point."""
        if not self.folder.is_muted:
            self.saving.save(self._trainer.keep_last, self.folder.note_saved)

    def _rescue(self, error: BaseException, is_new: bool) -> None:
        """Save the last resumable point of a run that is failing, without hiding why it fails."""
        self.journal.restart()
        try:
            self.saving.store.wait()
            self.save()
            self.saving.store.wait()
        except JflaxitError as failure:
            if isinstance(error, Interrupted):
                raise
            error.add_note(str(failure))
        if isinstance(error, Interrupted):
            self._report_interruption()
        elif not isinstance(error, DivergedError | FailedCheck) and self.team.size == 1:
            with suppress(Exception):  # The first error is the one to show.
                if note := self._keep_unsaved_weights():
                    error.add_note(note)
        if is_new and not self._trainer.step and not self.folder.is_muted:
            self.folder.clear()  # Nothing was learnt, so the corrected program should find the logdir free.
        self._step_back(is_spoilt=isinstance(error, DivergedError | DataError))

    def _keep_unsaved_weights(self) -> str:
        """Write the weights if they are newer than the last resumable point, and say so."""
        step, saved = self._trainer.step, self._last_point.state["step"]
        if saved >= step:
            return ""
        for name, model in models_of(self._trainer).items():
            model.save_weights(self.folder.path_for("checkpoint", f"Weights_{name}_interrupted.safetensors"))
        return (
            f"The run can be resumed from step {saved}. The weights of step {step} are in "
            "checkpoint/Weights_*_interrupted.safetensors."
        )

    def _report_interruption(self) -> None:
        saved = self._last_point.state["step"]
        message = f"Interrupted. Saved at step {saved}: go on with resume=True or --resume."
        message = f"{message} {self._keep_unsaved_weights()}".rstrip()
        self.team.wait_for_all()
        if not self.folder.is_muted:
            print(message, file=sys.stderr)

    def _step_back(self, is_spoilt: bool) -> None:
        """Return to the last resumable point, so that another `train()` repeats no half-done stage.

        Good steps since then are not thrown away: the unfinished epoch starts over with their weights.
        """
        point = self._last_point
        if point.state["step"] == self._trainer.step or is_spoilt:
            self.state.attributes.revert_to(self._start, point)
            self.state.restore(point, "The last resumable point", lasting=False)
            self._logs_to_cut = point.state["logs"]
        else:
            self.state.position.batches_done, self._is_ahead = 0, True

    def open_for_stage(self) -> None:
        """Take the logdir for a stage that is called outside `train()`."""
        if self.team.rank:
            self.folder.mute()
        elif not self.is_live and not self.folder.is_mine:
            _ = self.state.attributes
            with ExitStack() as held:
                self._take_folder(False, False, held)

    @property
    def may_log(self) -> bool:
        return self.is_live or not self.folder.holds_other_run

    def load_best(self) -> None:
        store = self.saving.store
        self.save()
        store.wait()
        self.team.wait_for_all()
        best, monitor = self.state.best, self._trainer.monitor
        if best.checkpoint is None and (names := store.names()):
            best = Best(**store.read(names[-1]).state["best"])
        if best.checkpoint and monitor not in (None, best.metric):
            raise CheckpointError(
                f"The run in {self.folder.logdir} kept the best epoch by {best.metric}, not by {monitor}. "
                "Leave out monitor= to load that one."
            )
        if (name := best.checkpoint) is None:
            cause = best.summary if best.metric else "Train first, with monitor= naming a validation metric"
            raise CheckpointError(f"{store.folder} has no best epoch. {cause}.")
        models, saved = models_of(self._trainer), store.read(name)
        source = f"The checkpoint {store.folder / name}"
        if best is not self.state.best:
            require_same_data(self._trainer, saved, source, will_train=False)
        arrays = {key: array for key, array in saved.arrays.items() if key.partition("/")[0] in models}
        load_arrays(models, with_present_averages(models, arrays), source)
        self._has_loaded_best = True
