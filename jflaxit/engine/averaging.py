"""Has edits of weights in an uncompiled step change their moving average as they would in a compiled one."""

from functools import partial

import jax

from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.scope import Cell


def _amend(updated: dict[Cell, Optimizer], cell: Cell, before: jax.Array) -> None:
    # An edit before the update is averaged in by that.
    if cell in updated:
        updated[cell].amend_average(cell, before)


class StepEdits:
    """An edit is noticed only at the model's next use, so what it means is settled in advance."""

    def __init__(self, step: int) -> None:
        self._models: set[Model] = set()
        #: The last step that is over, the latest one, and the parameters that the latest has updated.
        self._over = self._step = step
        self._updated: dict[Cell, Optimizer] = {}

    def expect(self, model: Model, step: int) -> None:
        """Edits from now on are part of that step, unless it is over."""
        if model.averages and step != self._over:
            model.binding.pull()
            model.binding.on_edit = partial(_amend, self._updated if step == self._step else {})
            self._models.add(model)

    def note_update(self, opt: Optimizer, step: int) -> None:
        earlier = self._updated if step == self._step else {}
        self._step, self._updated = step, earlier | {member.cell: opt for member in opt.params.members}
        for model in opt.params.models:
            self.expect(model, step)

    def end(self, step: int) -> None:
        self._over = step
        while self._models:
            binding = self._models.pop().binding
            binding.pull()
            binding.on_edit = None
