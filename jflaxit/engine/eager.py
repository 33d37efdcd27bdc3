"""An optimizer iteration without compilation, for `jit=False`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jflaxit.engine.gradient import Gradient, differentiate
from jflaxit.engine.records import call_loss_hook, name_of
from jflaxit.engine.step import Clock, Step
from jflaxit.engine.survey import Survey
from jflaxit.engine.tape import Replay
from jflaxit.engine.trace import explained
from jflaxit.engine.values import History
from jflaxit.engine.watch import Watch, Watched, watching
from jflaxit.optimizer import Optimizer
from jflaxit.scope import Cell

Put = Callable[[Any], None]


class EagerStep(Step):
    def __init__(self, host: Watched, clock: Clock, training: bool, replay: Replay) -> None:
        self.survey = Survey(host, History(), None)
        super().__init__(clock, training, clock.tick, partial(self.survey.visit, "model"))
        self._host, self._replay = host, replay

    def _differentiate(self, opt: Optimizer, hook: Callable[[], Any]) -> tuple[jax.Array, dict, Gradient]:
        self.survey.visit("step", hook)
        cells: list[Cell] = [member.cell for member in opt.params.members]
        metrics: dict[str, Any] = {}
        # Every place where the hook leaves a value that the gradient traces gets the plain value afterwards.
        places: list[Put] = []

        def loss_of(params: list[jax.Array]) -> tuple[jax.Array, list[Any]]:
            for cell, param in zip(cells, params, strict=True):
                cell.value = param
            start = {cell: cell.value for cell in cells}
            loss, found, left = self._run_hook(hook)
            metrics.update(found)
            for record in [metrics, *(record for _, record in self.records)]:
                left += [(partial(record.__setitem__, key), value) for key, value in record.items()]
            for cell, before in self.survey.cells.items():
                if cell.value is not start.get(cell, before):
                    left.append((partial(setattr, cell, "value"), cell.value))
            places.extend(place for place, _ in left)
            return loss, [value for _, value in left]

        try:
            with explained():
                loss, values, gradient = differentiate(loss_of, [cell.value for cell in cells], name_of(hook))
        except BaseException:
            self.survey.restore()
            raise
        for cell, value in self.survey.cells.items():
            cell.value = value
        for place, value in zip(places, values, strict=True):
            place(value)
        return loss, metrics, gradient

    def _run_hook(self, hook: Callable[[], Any]) -> tuple[jax.Array, dict, list[tuple[Put, Any]]]:
        outputs = self._replay.run(self._replay.inputs, self)
        connected = 0

        def connect(_: str = "") -> None:
            nonlocal connected
            self._replay.connect(self.survey.leaves[connected:], outputs)
            connected = len(self.survey.leaves)

        watch = Watch(self._host, self.survey, connect)
        attributes = dict(watch.attributes)
        try:
            connect()
            with watching(watch), self.nested():
                loss, metrics = call_loss_hook(hook)
        except BaseException:
            watch.attributes.clear()
            watch.attributes.update(attributes)
            raise
        after = Survey(self._host, History(), None)
        after.visit("step", hook)
        for name in self.survey.names | watch.assigned:
            after.add_attribute(name)
        left = []
        for leaf in after.leaves:
            if leaf.put and isinstance(leaf.value, jax.core.Tracer):
                # An output that was only stood in for must be the very same array again, for the tape.
                leaf.put(original := self._replay.original_of(leaf.value, outputs))
                if original is leaf.value:
                    left.append((leaf.put, leaf.value))
        return loss, metrics, left
