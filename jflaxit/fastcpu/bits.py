"""JAX's default random bits in one loop over the array, where its CPU form makes five."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.windows import written_out

# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS, _PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), np.uint32(0x1BD11BDA)
# Fewer values do not repay the longer compilation.
_MIN_SIZE = 1 << 14


@functools.partial(jax.jit, static_argnums=0)
def _threefry(shape: tuple[int, ...], key: jax.Array) -> jax.Array:
    first, second = lax.optimization_barrier(tuple(jax.random.key_data(key)))
    schedule = first, second, first ^ second ^ _PARITY
    left, right = first, lax.iota(jnp.uint32, math.prod(shape)) + second
    for block in range(1, 6):
        for by in _ROTATIONS[(block - 1) % 2]:
            left = left + right
            right = left ^ (right << by | right >> (32 - by))
        left, right = left + schedule[block % 3], right + (schedule[(block + 1) % 3] + block)
    return written_out(left ^ right).reshape(shape)


def random_bits(equation: core.JaxprEqn, _: Graph) -> Replacement | None:
    avals: list[Any] = [equation.invars[0].aval, equation.outvars[0].aval]
    key, bits = avals
    is_default = str(key.dtype) == "key<fry>" and jax.threefry_partitionable.value
    if not is_default or key.shape or bits.dtype != jnp.uint32 or not _MIN_SIZE <= bits.size < 1 << 32:
        return None
    return Replacement(functools.partial(_threefry, bits.shape), equation.invars)
