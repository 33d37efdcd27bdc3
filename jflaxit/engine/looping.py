"""Many small steps in one call, which spares a CPU the dispatch of each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.engine.jaxprs import loop_cost
from jflaxit.engine.step import Clock
from jflaxit.engine.trace import Trace

# Limits on the steps in one call. The operations keep a call to about a fifth of a second.
_MAX_STEPS, _MAX_OPERATIONS, _MAX_STACKED_BYTES = 64, 1.5e11, 16 << 20


def capacity_for(trace: Trace) -> int:
    """How many steps a call should take at most. It depends on shapes alone, never on timing."""
    stacked_bytes = sum(array.size * array.dtype.itemsize for array in (*trace.inputs[3], *trace.outputs[2]))
    steps = min(_MAX_OPERATIONS / (loop_cost(trace.jaxpr) + 1), _MAX_STACKED_BYTES / (stacked_bytes + 1))
    return max(min(_MAX_STEPS, int(steps)), 1)


def looped(step: Callable, trace: Trace, capacity: int) -> Callable:
    """`step` on each of some stacked batches. Their count is an argument, so it cannot change any bits."""
    _, assigned_shapes, record_shapes, _ = trace.outputs
    jaxpr = trace.jaxpr
    batch_variables = jaxpr.invars[len(jaxpr.invars) - len(trace.inputs[3]) :]
    first = len(jax.tree.leaves(trace.outputs[0]))
    # An attribute such as self.input is just a part of the batch, which need not be copied at every step.
    passed_on = {
        index: position
        for index, output in enumerate(jaxpr.outvars[first : first + len(assigned_shapes)])
        for position, variable in enumerate(batch_variables)
        if output is variable
    }

    def many_steps(written: list, kept: list, arguments: list, counts: jax.Array, batches: list) -> Any:
        clock, count = counts[:-1], counts[-1]

        def body(row: jax.Array, carry: Any) -> Any:
            now = clock + row * np.array(Clock(stream=0, tick=1, drawn=0), np.int32)
            cells, assigned, records, _ = step(
                carry[0], kept, arguments, now, [each[row] for each in batches]
            )
            rows = [earlier.at[row].set(new) for earlier, new in zip(carry[2], records, strict=True)]
            return cells, {index: assigned[index] for index in carry[1]}, rows

        computed = {
            i: jnp.zeros(s.shape, s.dtype) for i, s in enumerate(assigned_shapes) if i not in passed_on
        }
        rows = [jnp.zeros((capacity, *shape.shape), shape.dtype) for shape in record_shapes]
        cells, computed, rows = jax.lax.fori_loop(0, count, body, (written, computed, rows))
        computed |= {index: batches[position][count - 1] for index, position in passed_on.items()}
        return cells, [computed[index] for index in sorted(computed)], rows, count + 0

    return many_steps
