"""A resumed run must not train with an optimizer that it had replaced."""

import weakref
from typing import Any

from jflaxit.errors import CheckpointError
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.parts import find

#: An optimizer's rule, and the rate that it was built with.
type Design = list[Any]


def _design_of(opt: Optimizer) -> Design:
    return [str(opt.rule), opt.first_rate]


def _in_words(design: Design) -> str:
    rule, rate = design
    return rule if rate is None else f"{rule} with lr={rate}"


def _can_stand_in(present: Design, first: Design, later: Design) -> bool:
    """The first optimizer will do if the later one differs only in what a checkpoint holds: its rates."""
    return present == later or (present == first and first[0] == later[0])


class ReplacedOptimizers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first: dict[str, Design] = {}
        #: By name: the checkpoint's replacement, and the optimizer that this process had in its place.
        self._saved: dict[str, tuple[Design, weakref.ref[Optimizer]]] = {}
        self._stale: set[str] = set()

    def rules(self) -> dict[str, list[Design]]:
        """The first and the present design of each optimizer that is no longer what the run began with."""
        rules = {}
        for name, opt in find(self._trainer, Optimizer).items():
            saved = self._saved.get(name)
            design = saved[0] if saved and saved[1]() is opt else _design_of(opt)
            if self._first.setdefault(name, design) != design or saved:
                rules[name] = [self._first[name], design]
        return rules

    def load(self, saved: dict[str, list[Design]]) -> None:
        found = find(self._trainer, Optimizer)
        self._first |= {name: first for name, (first, _) in saved.items()}
        self._saved = {name: (later, weakref.ref(found[name])) for name, (_, later) in saved.items()}
        self._stale = {name for name in saved if not _can_stand_in(_design_of(found[name]), *saved[name])}

    def require_replacements(self) -> None:
        for name in self._stale:
            later, found = self._saved[name]
            if (opt := find(self._trainer, Optimizer).get(name)) and opt is found():
                raise CheckpointError(
                    f"The run had replaced self.{name} by {_in_words(later)}, but it is "
                    f"{_in_words(_design_of(opt))} now. Build the later optimizer before resuming."
                )
        self._stale = set()
