"""A resumed run must not train with an optimizer that it had replaced."""

from typing import Any

from jflaxit.errors import CheckpointError
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find


class ReplacedOptimizers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        #: By name: the rule that this process began with, and the one that the checkpoint had in its place.
        self._first: dict[str, str] = {}
        self._saved: dict[str, str] = {}
        self._stale: dict[str, Optimizer] = {}

    def rules(self) -> dict[str, str]:
        """Those of the optimizers that are no longer what the run began with."""
        found = find(self._trainer, Optimizer).items()
        rules = {
            name: self._saved[name] if self._stale.get(name) is opt else str(opt.rule) for name, opt in found
        }
        return {
            name: rule
            for name, rule in rules.items()
            if self._first.setdefault(name, rule) != rule or name in self._saved
        }

    def load(self, saved: dict[str, str]) -> None:
        self.rules()
        self._saved = saved
        found = find(self._trainer, Optimizer).items()
        self._stale = {
            name: opt
            for name, opt in found
            if self._first[name] == str(opt.rule) != saved.get(name, str(opt.rule))
        }

    def require_replacements(self) -> None:
        for name, opt in find(self._trainer, Optimizer).items() if self._stale else ():
            if self._stale.get(name) is opt:
                raise CheckpointError(
                    f"The run had replaced self.{name} by {self._saved[name]}, but it is {opt.rule} now. "
                    "Build the later optimizer before resuming."
                )
        self._stale = {}
