"""A trace, compiled: one call runs one step or, where that is faster, a whole run of them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jflaxit.devices import Placement
from jflaxit.engine.batches import Batch
from jflaxit.engine.jaxprs import same_computation
from jflaxit.engine.looping import Stacker, capacity_for, looped
from jflaxit.engine.records import Emitted
from jflaxit.engine.step import Clock
from jflaxit.engine.survey import shapes_of
from jflaxit.engine.trace import Trace
from jflaxit.scope import Cell


def place(value: Any, placement: Placement) -> Any:
    leaves = jax.tree.leaves(value)
    if all(isinstance(leaf, jax.Array) and leaf.sharding == placement.state for leaf in leaves):
        return value
    # A device may read a NumPy array in place, after its owner has changed it.
    copies = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, value)
    return jax.device_put(copies, placement.state)


def place_cells(cells: Iterable[Cell], placement: Placement) -> None:
    for cell in cells:
        # A learning rate stays a Python float.
        if not isinstance(cell.value, float):
            cell.value = place(cell.value, placement)


class Program:
    def __init__(
        self, trace: Trace, placement: Placement, may_loop: bool, earlier: Sequence["Program"]
    ) -> None:
        self.trace, self._placement = trace, placement
        self._written = [trace.cells[index] for index in trace.written]
        self._read = sorted(set(range(len(trace.cells))) - set(trace.written))
        self._kept = [trace.cells[index] for index in self._read]
        #: Whether a step changes something that the next must be looked up by.
        self.is_stateful = any(assignment.is_read for assignment in trace.assignments) or shapes_of(
            trace.outputs[0]
        ) != shapes_of([trace.inputs[0][index] for index in trace.written])
        may_loop = may_loop and placement.is_one_cpu and not (self.is_stateful or trace.conditions)
        self.capacity = capacity_for(trace) if may_loop else 1
        twin = next((other for other in earlier if self._is_twin(other)), None)
        self.is_new = twin is None
        self._compiled: Any = twin._compiled if twin else self._compile()

    def _is_twin(self, other: "Program") -> bool:
        mine, theirs = self.trace, other.trace
        return (
            (self.capacity, mine.written) == (other.capacity, theirs.written)
            and jax.tree.structure((mine.inputs, mine.outputs))
            == jax.tree.structure((theirs.inputs, theirs.outputs))
            and same_computation(mine.jaxpr, theirs.jaxpr)
        )

    def _one_step(self, written: list, kept: list, arguments: list, clock: jax.Array, batch: list) -> Any:
        by_index = dict(zip([*self.trace.written, *self._read], [*written, *kept], strict=True))
        inputs = ([by_index[index] for index in sorted(by_index)], arguments, clock, batch)
        outputs = core.jaxpr_as_fun(self.trace.jaxpr)(*jax.tree.leaves(inputs))
        return jax.tree.structure(self.trace.outputs).unflatten(outputs)

    def _compile(self) -> Any:
        cells, arguments, clock, batch = self.trace.inputs
        state = self._placement.state
        batch_shardings = [self._placement.of_batch(array) for array in batch]
        if self.capacity > 1:
            clock = jax.ShapeDtypeStruct((clock.size + 1,), clock.dtype)
            batch = [jax.ShapeDtypeStruct((self.capacity, *array.shape), array.dtype) for array in batch]
        step = jax.jit(
            looped(self._one_step, self.trace, self.capacity) if self.capacity > 1 else self._one_step,
            in_shardings=(state, state, state, state, batch_shardings),
            out_shardings=(state, None, state, None),
            donate_argnums=0,
        )
        written, kept = ([cells[index] for index in part] for part in (self.trace.written, self._read))
        return step.lower(written, kept, arguments, clock, batch).compile()

    def fits(self, tokens: list[Any]) -> bool:
        return tokens[: len(self.trace.tokens)] == self.trace.tokens

    def is_for_step(self, number: int) -> bool:
        return all((number % every == 0) == due for every, due in self.trace.conditions.items())

    def run(
        self, arguments: list, clock: Clock, batches: Sequence[Batch], stacker: Stacker
    ) -> tuple[list, Emitted, Any]:
        """Run a step for each batch. Returns the last one's assigned arrays, the records and the result."""
        if shared := [cell for cell in self._written if cell.private is not cell.value]:
            # Donation destroys an array, so those that anyone else may hold are copied first.
            copies = jax.device_put([cell.value for cell in shared], self._placement.state, may_alias=False)
            for cell, copy in zip(shared, copies, strict=True):
                cell.value = cell.private = copy
        is_loop = self.capacity > 1
        call = partial(
            self._compiled,
            [cell.value for cell in self._written],
            [cell.value for cell in self._kept],
            arguments[: len(self.trace.inputs[1])],
            np.array([*clock, len(batches)] if is_loop else clock, np.int32),
        )
        if is_loop:
            cells, assigned, records, result = stacker.call(call, batches, self.capacity)
        else:
            cells, assigned, records, result = call(list(map(self._placed, batches[0].arrays)))
        for cell, value in zip(self._written, cells, strict=True):
            cell.value = cell.private = value
        values = iter(records)
        named = [(tag, {key: next(values) for key in keys}) for tag, keys in self.trace.record_keys]
        return assigned, Emitted(clock.tick, len(batches), batches[0].samples, named, is_loop), result

    def _placed(self, array: Any) -> Any:
        wanted = self._placement.of_batch(array)
        is_elsewhere = isinstance(array, jax.Array) and array.sharding != wanted
        return jax.device_put(array, wanted) if is_elsewhere else array
