"""Has a large program run on the thread that calls it, where its scratch memory is reused.

glibc serves XLA's own threads from heaps of 64 MiB, and maps any larger block afresh whatever it is told. A
step then spends a third of its time on page faults. Only the main thread's heap can keep such a block.
"""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

# A program's scratch memory is two to five times what its products write.
_LARGE_BYTES = 12 << 20


def _product_bytes(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
            result: Any = equation.outvars[0].aval
            total += result.size * result.dtype.itemsize
        inner = sum(map(_product_bytes, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total


def needs_much_scratch(jaxpr: core.Jaxpr) -> bool:
    return _product_bytes(jaxpr) > _LARGE_BYTES


def on_calling_thread(never: jax.Array) -> jax.Array:
    """A value for a program to return. XLA runs one that may call Python at once, if its inputs are ready."""
    return lax.cond(never, lambda: jax.pure_callback(np.asarray, never, never), lambda: never)
