"""A trace, compiled: one call runs one step or, where that is faster, a whole run of them."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jflaxit import fastcpu
from jflaxit.devices import Placement
from jflaxit.engine.batches import Batch
from jflaxit.engine.jaxprs import same_computation
from jflaxit.engine.looping import capacity_for, looped
from jflaxit.engine.lowering import Lowering
from jflaxit.engine.records import Emitted
from jflaxit.engine.stacking import Stacker
from jflaxit.engine.step import Clock
from jflaxit.engine.trace import Trace
from jflaxit.engine.values import shapes_of
from jflaxit.errors import HookError
from jflaxit.model.binding import WeightCell
from jflaxit.scope import Cell


def place_cells(cells: Iterable[Cell], placement: Placement) -> None:
    for cell in cells:
        # A learning rate stays a Python float.
        if isinstance(cell.value, float):
            continue
        leaves, structure = jax.tree.flatten(cell.value)
        placed = [placement.put(leaf, placement.of_state(leaf)) for leaf in leaves]
        if not all(map(operator.is_, placed, leaves, strict=True)):
            cell.value = jax.tree.unflatten(structure, placed)


class Program:
    def __init__(
        self,
        trace: Trace,
        placement: Placement,
        lowering: Lowering,
        may_loop: bool,
        earlier: Sequence[Program],
    ) -> None:
        #: Whether a call returns only when its steps are done.
        self.runs_at_once = lowering.is_for_cpu(placement) and fastcpu.needs_much_scratch(trace.jaxpr)
        trace = replace(trace, jaxpr=lowering.rewrite(trace.jaxpr, placement))
        self.trace, self._placement, self._lowering = trace, placement, lowering
        #: Whether a step changes something that the next must be looked up by.
        self.is_stateful = any(assignment.is_read for assignment in trace.assignments) or shapes_of(
            trace.outputs[0]
        ) != shapes_of([trace.inputs[0][index] for index in trace.written])
        # Weights that the user's modules get after each call would have to be copied to be donated.
        shown = WeightCell if self.is_stateful or not may_loop else ()
        self._donated = [index for index in trace.written if not isinstance(trace.cells[index], shown)]
        self._kept = sorted(set(range(len(trace.cells))) - set(self._donated))
        # Plain Python must be able to read what a single call gives it, even in a run of several processes.
        may_spread = may_loop
        may_loop = may_loop and placement.is_one_cpu and not (self.is_stateful or trace.conditions)
        self.capacity = capacity_for(trace) if may_loop else 1
        twin = next((other for other in earlier if self._is_twin(other)), None)
        self.is_new = twin is None
        self._compiled: Any = twin._compiled if twin else self._compile(may_spread)

    def _is_twin(self, other: Program) -> bool:
        first, second = (
            (p.capacity, p._donated, p.trace.written, jax.tree.structure((p.trace.inputs, p.trace.outputs)))
            for p in (self, other)
        )
        return first == second and same_computation(self.trace.jaxpr, other.trace.jaxpr)

    def _one_step(self, donated: list, kept: list, arguments: list, clock: jax.Array, batch: list) -> Any:
        by_index = dict(zip([*self._donated, *self._kept], [*donated, *kept], strict=True))
        inputs = ([by_index[index] for index in sorted(by_index)], arguments, clock, batch)
        outputs = core.jaxpr_as_fun(self.trace.jaxpr)(*jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(self.trace.outputs), outputs)

    def _all_steps(self, donated: list, kept: list, arguments: list, clock: jax.Array, batch: list) -> Any:
        steps = looped(self._one_step, self.trace, self.capacity) if self.capacity > 1 else self._one_step
        marker = fastcpu.on_calling_thread(clock[-1] < 0) if self.runs_at_once else None
        return *steps(donated, kept, arguments, clock, batch), marker

    def _compile(self, may_spread: bool) -> Any:
        cells, arguments, clock, batch = self.trace.inputs
        placement, whole = self._placement, self._placement.whole
        donated, kept = ([cells[index] for index in part] for part in (self._donated, self._kept))
        state = jax.tree.map(placement.of_state, (donated, kept, self.trace.outputs[0]))
        rows = [placement.of_batch(array) for array in batch]
        results = None if may_spread or placement.team.size == 1 else whole
        if self.capacity > 1:
            clock = jax.ShapeDtypeStruct((clock.size + 1,), clock.dtype)
            batch = [jax.ShapeDtypeStruct((self.capacity, *array.shape), array.dtype) for array in batch]
        step = jax.jit(
            self._all_steps,
            in_shardings=(state[0], state[1], whole, whole, rows),
            out_shardings=(state[2], results, whole, results, None),
            donate_argnums=0,
            compiler_options=self._lowering.compiler_options(self.trace.jaxpr, self.capacity > 1, placement),
        )
        if self.runs_at_once:
            return step  # Compiled ahead of time, a program with a callback checks each argument in Python.
        return step.lower(donated, kept, arguments, clock, batch).compile()

    def fits(self, tokens: list[Any]) -> bool:
        return tokens[: len(self.trace.tokens)] == self.trace.tokens

    def is_for_step(self, number: int) -> bool:
        return all((number % every == 0) == due for every, due in self.trace.conditions.items())

    def run(
        self, arguments: list, clock: Clock, batches: Sequence[Batch], stacker: Stacker
    ) -> tuple[list, Emitted, Any]:
        """Run a step for each batch. Returns the last one's assigned arrays, the records and the result."""
        if clock.tick + len(batches) - 1 > self.trace.last_step:
            raise HookError("A hook's product of self.step no longer fits in 32 bits. Use 1.0 * self.step.")
        donated, kept = ([self.trace.cells[index] for index in part] for part in (self._donated, self._kept))
        if shared := [cell for cell in donated if cell.private is not cell.value]:
            # Donation destroys an array, so those that anyone else may hold are copied first.
            held = [cell.value for cell in shared]
            copies = jax.device_put(held, jax.tree.map(self._placement.of_state, held), may_alias=False)
            for cell, copy in zip(shared, copies, strict=True):
                cell.value = cell.private = copy
        is_loop = self.capacity > 1
        state = [cell.value for cell in donated], [cell.value for cell in kept]
        counts = np.array([*clock, len(batches)] if is_loop else clock, np.int32)

        def call(batch: list) -> Any:
            inputs = *state, arguments[: len(self.trace.inputs[1])], counts, batch
            if self.runs_at_once:
                inputs = jax.block_until_ready((*inputs[:-1], jax.device_put(batch, self._placement.whole)))
            return self._compiled(*inputs)[:-1]

        if is_loop:
            cells, assigned, records, result = stacker.call(call, batches, self.capacity)
        else:
            cells, assigned, records, result = call(list(map(self._placed, batches[0].arrays)))
        for index, value in zip(self.trace.written, cells, strict=True):
            cell = self.trace.cells[index]
            cell.value = cell.private = value
        values = iter(records)
        named = [(tag, {key: next(values) for key in keys}) for tag, keys in self.trace.record_keys]
        return assigned, Emitted(clock.tick, len(batches), batches[0].samples, named, is_loop), result

    def _placed(self, array: Any) -> Any:
        if not isinstance(array, jax.Array) and self._placement.team.size == 1:
            return np.asarray(array)
        return self._placement.put(array, self._placement.of_batch(array))
