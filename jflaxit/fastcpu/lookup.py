"""An embedding's rows are copied whole. Inside the loop of what follows, XLA would look up each number."""

from typing import Any

from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.windows import written_out

_MIN_SIZE, _MIN_ROW = 1 << 16, 16


def gather(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    result: Any = equation.outvars[0].aval
    if result.size < _MIN_SIZE or max(equation.params["slice_sizes"], default=1) < _MIN_ROW:
        return None
    return Replacement(
        lambda *operands: written_out(equation.primitive.bind(*operands, **equation.params)), equation.invars
    )
