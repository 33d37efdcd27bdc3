"""Takes a snapshot of a whole trainer, and puts one back."""

import copy
from dataclasses import asdict, dataclass, field
from typing import Any

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.snapshot import arrays_of, load_arrays, off_device_if_large
from jflaxit.distributed import is_readable, on_host
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find, models_of, stateful_parts
from jflaxit.trainer.run.attributes import PREFIX, Attributes
from jflaxit.trainer.run.best import Best
from jflaxit.trainer.run.folder import Folder
from jflaxit.trainer.run.journal import Journal
from jflaxit.trainer.run.optimizers import ReplacedOptimizers
from jflaxit.trainer.run.same_data import descriptions_of


@dataclass
class Position:
    """How far the run has come."""

    epochs_done: int = 0
    #: The batches of the unfinished epoch that have been trained on.
    batches_done: int = 0
    #: The settings that made those batches.
    order: dict[str, list[Any]] = field(default_factory=dict)
    #: The last step whose change of rate has been applied.
    rates_step: int = 0
    #: The checkpoints of `check_point_pos`, which are never removed.
    pinned: list[str] = field(default_factory=list)


class RunState:
    def __init__(self, trainer: Any, journal: Journal, folder: Folder) -> None:
        self._trainer, self._journal, self._folder = trainer, journal, folder
        self.position = Position()
        self.best = Best()
        self.history: dict[str, dict[str, list[float]]] = {}
        self._attributes: Attributes | None = None
        self._optimizers = ReplacedOptimizers(trainer)

    @property
    def attributes(self) -> Attributes:
        """First asked for when the run begins, which is what later changes are measured from."""
        self._attributes = self._attributes or Attributes(self._trainer)
        return self._attributes

    def require_replacements(self) -> None:
        """Before a step."""
        self.attributes.require_replacements(validating=False)
        self._optimizers.require_replacements()

    def capture(self, everything: bool = False) -> Snapshot:
        trainer = self._trainer
        trainer._engine.settle()
        trained = {m.cell for opt in find(trainer, Optimizer).values() for m in opt.params.members}
        state = {
            "step": int(trainer.step),
            "current_epoch": int(trainer.current_epoch),
            "position": asdict(self.position),
            "best": asdict(self.best),
            "history": {tag: {k: list(v) for k, v in keys.items()} for tag, keys in self.history.items()},
            "totals": copy.deepcopy(self._journal.totals),
            "data": descriptions_of(trainer),
            "rules": self._optimizers.rules(),
            "numbers": trainer._engine.state_dict(),
            "logs": self._folder.position(),
            "trained": [
                f"{name}/weights/{key}"
                for name, model in models_of(trainer).items()
                for key, cell in model.saved_cells().items()
                if cell in trained
            ],
        }
        snapshot = Snapshot(off_device_if_large(arrays_of(stateful_parts(trainer))), state)
        self.attributes.save(snapshot, everything)
        snapshot.arrays = {k: a if is_readable(a) else on_host(a) for k, a in snapshot.arrays.items()}
        return snapshot

    def restore(self, snapshot: Snapshot, source: str, lasting: bool = True) -> None:
        """Make the trainer as it was. The logs are the caller's to rewind."""
        trainer, state, attributes = self._trainer, copy.deepcopy(snapshot.state), self.attributes
        arrays = {name: array for name, array in snapshot.arrays.items() if not name.startswith(PREFIX)}
        load_arrays(stateful_parts(trainer), arrays, source)
        attributes.load(snapshot, lasting)
        if lasting:
            self._optimizers.load(state.get("rules", {}))
        trainer.step, trainer.current_epoch = state["step"], state["current_epoch"]
        self.history = state["history"]
        self.position, self.best = Position(**state["position"]), Best(**state["best"])
        self._journal.totals = state["totals"]
        self._journal.restart()
        trainer._engine.load_state_dict(state["numbers"])
