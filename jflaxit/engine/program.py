"""A trace, compiled: one call runs one step or, where that is faster, a whole run of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jflaxit.devices import Placement
from jflaxit.engine.batches import Batch, stack
from jflaxit.engine.jaxprs import loop_cost, same_computation
from jflaxit.engine.records import Emitted
from jflaxit.engine.step import Clock
from jflaxit.engine.survey import shapes_of
from jflaxit.engine.trace import Trace
from jflaxit.scope import Cell

# Limits on the steps in one call. The operations keep a call to a few hundredths of a second.
_MAX_STEPS, _MAX_OPERATIONS, _MAX_BATCH_BYTES = 64, 5e9, 8 << 20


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
        self.capacity = self._capacity() if may_loop else 1
        twin = next((other for other in earlier if self._is_twin(other)), None)
        self.is_new = twin is None
        self._compiled: Any = twin._compiled if twin else self._compile()

    def _capacity(self) -> int:
        trace = self.trace
        if self.is_stateful or trace.conditions or not self._placement.is_one_cpu:
            return 1
        batch_bytes = sum(array.size * array.dtype.itemsize for array in trace.inputs[3])
        steps = min(_MAX_OPERATIONS / (loop_cost(trace.jaxpr) + 1), _MAX_BATCH_BYTES / (batch_bytes + 1))
        return min(_MAX_STEPS, int(steps)) if steps >= 4 else 1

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

    def _many_steps(
        self, written: list, kept: list, arguments: list, counts: jax.Array, batches: list
    ) -> Any:
        # The count is an argument, so a step's bits do not depend on how many run together.
        clock, count = counts[:-1], counts[-1]

        def body(row: jax.Array, carry: Any) -> Any:
            now = clock + row * np.array(Clock(stream=0, tick=1, drawn=0), np.int32)
            batch = [array[row] for array in batches]
            cells, assigned, records, _ = self._one_step(carry[0], kept, arguments, now, batch)
            return (
                cells,
                assigned,
                [rows.at[row].set(new) for rows, new in zip(carry[2], records, strict=True)],
            )

        _, assigned, records, _ = self.trace.outputs
        start = (
            written,
            [jnp.zeros(array.shape, array.dtype) for array in assigned],
            [jnp.zeros((self.capacity, *array.shape), array.dtype) for array in records],
        )
        return *jax.lax.fori_loop(0, count, body, start), None

    def _compile(self) -> Any:
        cells, arguments, clock, batch = self.trace.inputs
        state = self._placement.state
        batch_shardings = [self._placement.of_batch(array) for array in batch]
        if self.capacity > 1:
            clock = jax.ShapeDtypeStruct((clock.size + 1,), clock.dtype)
            batch = [jax.ShapeDtypeStruct((self.capacity, *array.shape), array.dtype) for array in batch]
        step = jax.jit(
            self._many_steps if self.capacity > 1 else self._one_step,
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

    def run(self, arguments: list, clock: Clock, batches: Sequence[Batch]) -> tuple[list, Emitted, Any]:
        """Run a step for each batch. Returns the last one's assigned arrays, the records and the result."""
        if shared := [cell for cell in self._written if cell.private is not cell.value]:
            # Donation destroys an array, so those that anyone else may hold are copied first.
            copies = jax.device_put([cell.value for cell in shared], self._placement.state, may_alias=False)
            for cell, copy in zip(shared, copies, strict=True):
                cell.value = cell.private = copy
        if self.capacity > 1:
            counts, arrays = np.array([*clock, len(batches)], np.int32), stack(batches, self.capacity)
        else:
            counts = np.array(clock, np.int32)
            arrays = [
                jax.device_put(array, self._placement.of_batch(array))
                if isinstance(array, jax.Array)
                else array
                for array in batches[0].arrays
            ]
        cells, assigned, records, result = self._compiled(
            [cell.value for cell in self._written],
            [cell.value for cell in self._kept],
            arguments[: len(self.trace.inputs[1])],
            counts,
            arrays,
        )
        for cell, value in zip(self._written, cells, strict=True):
            cell.value = cell.private = value
        values = iter(records)
        named = [(tag, {key: next(values) for key in keys}) for tag, keys in self.trace.record_keys]
        return (
            assigned,
            Emitted(clock.tick, len(batches), batches[0].samples, named, self.capacity > 1),
            result,
        )
