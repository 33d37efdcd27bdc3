"""Redraws the kernels of a module."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflaxit.errors import ConfigError
from jflaxit.model.binding import dotted

Initializer = Callable[..., jax.Array]

# Plain normal distributions, as in PyTorch; JAX's own he_normal and glorot_normal are truncated.
_NAMED: dict[str, Initializer] = {
    "kaiming": jax.nn.initializers.variance_scaling(2.0, "fan_in", "normal"),
    "xavier": jax.nn.initializers.variance_scaling(1.0, "fan_avg", "normal"),
}


def redraw_kernels(module: nnx.Module, init_method: str | Initializer) -> None:
    initializer = _NAMED.get(init_method) if isinstance(init_method, str) else init_method
    if not callable(initializer):
        raise ConfigError(
            f"Unknown init_method {init_method!r}. Valid: None (keep the weights), "
            f"{', '.join(map(repr, _NAMED))}, or a JAX initializer such as jax.nn.initializers.normal(0.02)."
        )
    for path, layer in nnx.iter_modules(module):
        kernel = vars(layer).get("kernel")
        if not isinstance(kernel, nnx.Param) or kernel.ndim < 2:
            continue
        # Seeding from the old values makes the result follow the seed that the module was built with.
        seed = zlib.crc32(np.asarray(kernel[...]).tobytes(), zlib.crc32(dotted(path).encode()))
        shape = _fan_shape(layer, kernel.shape)
        # Layers stacked for nnx.scan have one kernel with leading axes, which are no part of the fan.
        keys = jax.random.split(jax.random.key(seed >> 1), kernel.size // math.prod(shape))
        kernel[...] = jnp.stack([initializer(key, shape, kernel.dtype) for key in keys]).reshape(kernel.shape)


def _fan_shape(layer: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The kernel of one layer, as an initializer must see it to get its inputs and outputs right."""
    if isinstance(layer, nnx.LinearGeneral):
        return math.prod(layer.in_features), math.prod(layer.out_features)
    if isinstance(layer, nnx.Conv | nnx.ConvTranspose):
        return tuple(layer.kernel_shape)
    return shape[-2:] if isinstance(layer, nnx.Linear) else shape
