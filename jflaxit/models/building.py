"""Builds a network without the seconds that Flax's initializers take to compile one by one."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def build[Network: nnx.Module](network: Callable[..., Network], *args: Any, seed: int = 0) -> Network:
    """`network(*args, rngs=nnx.Rngs(seed))`, as one program that is quick to compile and slow to run.

    That suits networks of up to a few million parameters whose layers are not shared.
    """
    quick = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
    return jax.jit(lambda: network(*args, rngs=nnx.Rngs(seed)), compiler_options=quick)()
