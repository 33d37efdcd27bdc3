"""A layer's products on a few images at a time, which bounds the memory that a form needs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.layer import Layer, Role
from jflaxit.fastcpu.windows import pad

Arrays = dict[str, jax.Array]
Results = dict[Role, jax.Array]


def images_near(batch: int, aim: int) -> int:
    """How many to take at a time, so that few blank ones are needed to fill the last turn."""
    if batch <= 2 * aim:
        return batch
    return min(range(-(-aim * 2 // 3), aim * 3 // 2 + 1), key=lambda n: (-batch % n, abs(n - aim)))


def in_turns(
    compute: Callable[[Layer, Arrays], Results], layer: Layer, images: int, arrays: Arrays
) -> Results:
    if images == layer.batch:
        return compute(layer, arrays)
    widths = [(0, -layer.batch % images), (0, 0), (0, 0), (0, 0)]
    stacks = {k: pad(v, widths).reshape(-1, images, *v.shape[1:]) for k, v in arrays.items() if k != "w"}
    on_few = functools.partial(compute, layer._replace(batch=images))

    def turn(gradient: jax.Array, few: Arrays) -> tuple[jax.Array, Results]:
        results = on_few(arrays | few)
        return gradient + results.pop("kernel_gradient", 0), results

    shapes = jax.eval_shape(on_few, arrays | {name: stack[0] for name, stack in stacks.items()})
    zeros = jnp.zeros(shapes["kernel_gradient"].shape if "kernel_gradient" in shapes else (), "float32")
    gradient, parts = lax.scan(turn, zeros, stacks)
    results = {role: part.reshape(-1, *part.shape[2:])[: layer.batch] for role, part in parts.items()}
    return results | {"kernel_gradient": gradient}
