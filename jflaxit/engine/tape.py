"""Model calls made from plain Python, kept so that a later loss can be differentiated through them.

Outside a trace an output is just numbers. So the calls that lead to it are run again inside the gradient,
from the same layer state and key, and their outputs stand in wherever the hook finds the first ones.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jflaxit.engine.batches import Batch
from jflaxit.engine.gradient import refusing_gradient
from jflaxit.engine.step import Clock, Step, key_at
from jflaxit.engine.values import Leaf
from jflaxit.errors import HookError
from jflaxit.model import Model
from jflaxit.model.binding import Copy, Layout, WeightCell
from jflaxit.optimizer import Optimizer

#: Which replayed call, counting from 1, and which of its output arrays. 0 stands for the outdated outputs.
Link = tuple[int, int]


@dataclass
class Call:
    model: Model
    layout: Layout
    method: str
    arguments: Batch
    #: The model's cells and their values just before the call.
    values: dict[WeightCell, Any]
    clock: Clock
    outputs: list[weakref.ref]
    has_sown: bool

    def current_among(self, cells: set[WeightCell]) -> list[bool]:
        return [cell in cells and cell.value is value for cell, value in self.values.items()]


class Use(NamedTuple):
    """A moment at which a model's weights were handed to plain Python, and the arrays that existed then."""

    values: dict[WeightCell, Any]
    older: list[weakref.ref]


def existing_arrays() -> list[weakref.ref]:
    return list(map(weakref.ref, jax.live_arrays()))


class Tape:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._uses: dict[Model, list[Use]] = {}
        self._tick = -1

    def note_use(self, model: Model, tick: int, older: list[weakref.ref] | None = None) -> None:
        """`older` is what `existing_arrays` gave just before the use, if that was not now."""
        if tick != self._tick:
            self._tick, self._uses = tick, {}
            self._calls = [call for call in self._calls if _could_matter(call)]
        values = {cell: cell.value for cell in model.binding.cells.values()}
        uses = self._uses.setdefault(model, [])
        if not uses or any(uses[-1].values.get(cell) is not values[cell] for cell in _parameters(model)):
            uses[1:] = []
            uses.append(Use(values, older or existing_arrays()))

    def record(self, call: Call) -> None:
        self._calls = [
            *(each for each in self._calls if any(ref() is not None for ref in each.outputs)),
            call,
        ]

    @property
    def samples(self) -> int:
        return self._calls[-1].arguments.samples if self._calls else 0

    def replay_for(self, opt: Optimizer) -> Replay:
        cells = {member.cell for member in opt.params.members}
        uses = (use for model in self._uses.values() for use in model)
        relevant = [use for use in uses if any(use.values.get(cell) is cell.value for cell in cells)]
        return Replay(self._calls, opt, [use.older for use in relevant])


def _parameters(model: Model) -> list[WeightCell]:
    return [cell for cell in model.binding.cells.values() if cell.is_parameter]


def _is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.inexact)


def _could_matter(call: Call) -> bool:
    cells = _parameters(call.model)
    return all(call.values.get(cell) is cell.value for cell in cells)


class Replay:
    """The recorded calls that depend on some parameters, as a function of those parameters' cells."""

    def __init__(self, calls: Sequence[Call], opt: Optimizer, older: list[list[weakref.ref]]) -> None:
        cells, self._any_cell = {member.cell for member in opt.params.members}, opt.params.members[0].cell
        self._older, self._called = older, dict.fromkeys(call.model for call in calls)
        self._links: dict[int, Link] = {}
        self._unrelated: set[int] = set()
        #: Outputs of the parameters as they were before an update.
        self._outdated: list[Any] = []
        self._outputs: list[Any] = []
        self._plan: list[tuple[Call, list[bool], list[Link | None]]] = []
        for call in calls:
            current = call.current_among(cells)
            links = [self.link(f"An argument of {call.model.name}", array) for array in call.arguments.arrays]
            outputs = [ref() for ref in call.outputs]
            self._outputs += outputs  # Alive, so that their ids stay theirs.
            if any(current) or any(links) or call.has_sown:
                self._plan.append((call, current, links))
                self._links |= {
                    id(out): (len(self._plan), i) for i, out in enumerate(outputs) if out is not None
                }
            else:
                self._unrelated.update(map(id, outputs))
            if any(cell in cells and cell.value is not value for cell, value in call.values.items()):
                for output in filter(_is_float, outputs):
                    self._links[id(output)] = 0, len(self._outdated)
                    self._outdated.append(output)

    def link(self, path: str, value: Any) -> Link | None:
        """Where `value` comes from in the replay. Raises if a gradient might be lost on the way to it."""
        if id(value) in self._links:
            return self._links[id(value)]
        if not _is_float(value) or id(value) in self._unrelated or isinstance(value, jax.core.Tracer):
            return None
        if not all(any(reference() is value for reference in older) for older in self._older):
            raise HookError(
                f"{path} was computed between the forward pass and the loss hook. In a plain loop or with "
                "jit=False, no gradient can follow that. If it derives from a network's output, compute it "
                "inside the hook or the network; if not, compute it before the forward pass, with any "
                "calls under `with net.evaluating():`. A compiled train_step has no such limit."
            )
        return None

    @property
    def models(self) -> list[Model]:
        return [call.model for call, _, _ in self._plan]

    @property
    def token(self) -> list[Any]:
        """All about the replay that is compiled in."""
        return [
            (call.model, call.layout, call.method, call.arguments.signature, current, links)
            for call, current, links in self._plan
        ]

    @property
    def inputs(self) -> tuple[list[Any], list[Any]]:
        return self._outdated, [
            (
                call.arguments.arrays,
                [value for value, live in zip(call.values.values(), current, strict=True) if not live],
                call.clock,
            )
            for call, current, _ in self._plan
        ]

    def run(self, inputs: tuple[list[Any], list[Any]], step: Step) -> list[list[Any]]:
        """The outputs of each call. What the calls leave in variables is there for the hook to read too."""
        step.left_on |= {model: {} for model in self._called}
        outdated, calls = inputs
        outputs: list[list[Any]] = [[refusing_gradient(each, self._any_cell.value) for each in outdated]]
        for (call, current, links), (arrays, old, clock) in zip(self._plan, calls, strict=True):
            recorded = iter(old)
            values = [
                cell.value if live else next(recorded)
                for cell, live in zip(call.values, current, strict=True)
            ]
            arrays = [
                outputs[link[0]][link[1]] if link else array
                for link, array in zip(links, arrays, strict=True)
            ]
            copy = Copy(call.layout, values, key_at(clock) if call.layout.is_random else None)
            outputs.append(output_arrays(copy.call(call.method, *call.arguments.rebuild(arrays))))
            changed = {
                call.layout.paths[i]: value
                for i, value in copy.changes(parameters=False).items()
                if not isinstance(call.layout.leaves[i], nnx.BatchStat)
            }
            step.left_on[call.model] = changed | copy.sown
        return outputs

    def original_of(self, value: Any, outputs: list[list[Any]]) -> Any:
        """The recorded output that `value` is the replay of, or else `value`."""
        for output in self._outputs:
            link = self._links.get(id(output))
            if link and outputs[link[0]][link[1]] is value:
                return output
        return value

    def connect(self, leaves: Sequence[Leaf], outputs: list[list[Any]]) -> None:
        for leaf in leaves:
            if link := self.link(leaf.path, leaf.value):
                if leaf.put is None:
                    raise HookError(f"No gradient can reach {leaf.path}. Assign it to an attribute instead.")
                leaf.put(outputs[link[0]][link[1]])


def output_arrays(output: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(output) if isinstance(leaf, jax.Array)]
