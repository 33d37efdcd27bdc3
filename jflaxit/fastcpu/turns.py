"""A layer's products on a few images at a time, so that what a form writes in between stays in the cache."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.layer import Layer, Role
from jflaxit.fastcpu.windows import pad

Arrays = dict[str, jax.Array]
Results = dict[Role, jax.Array]
Compute = Callable[[Layer, Arrays], Results]

# A loop must store its inputs and clear its outputs, which unrolled turns spare. But they compile slowly.
_MAX_UNROLLED, _MAX_GROWTH = 8, 4


def _images_near(batch: int, aim: int) -> int:
    """How many to take at a time, so that the last turn is as full as can be."""
    return min(range(-(-aim * 2 // 3), aim * 3 // 2 + 1), key=lambda n: (-batch % n, abs(n - aim)))


def _unrolled(compute: Compute, layer: Layer, images: int, arrays: Arrays) -> Results:
    turns: list[Results] = []
    zero = gradient = jnp.float32(0)
    for start in range(0, layer.batch, images):
        few = {k: v if k == "w" else v[start : start + images] + zero for k, v in arrays.items()}
        results = compute(layer._replace(batch=min(images, layer.batch - start)), few)
        gradient += results.pop("kernel_gradient", 0)
        # The next turn waits for this zero, and so XLA gives it the same scratch memory. Of an input gradient
        # one value is enough to wait for: cropping all of it here would be a copy.
        late: Results = {role: results.pop(role) for role in list(results) if role == "input_gradient"}
        corners = [result[0, 0, 0, 0] for result in late.values()]
        zero, gradient, results, _ = lax.optimization_barrier((zero, gradient, results, corners))
        turns.append(results | late)
    joined = {role: jnp.concatenate([turn[role] for turn in turns]) for role in turns[0]}
    return joined | {"kernel_gradient": gradient}


def _looped(compute: Compute, layer: Layer, images: int, arrays: Arrays) -> Results:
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


def images_at_once(batch: int, aim: int) -> int:
    if batch <= 2 * aim:
        return batch
    if batch > _MAX_UNROLLED * _MAX_GROWTH * aim:
        return _images_near(batch, 2 * aim)
    return max(_images_near(batch, aim), -(-batch // _MAX_UNROLLED))


def in_turns(compute: Compute, layer: Layer, images: int, arrays: Arrays) -> Results:
    if images == layer.batch:
        return compute(layer, arrays)
    return (_unrolled if images * _MAX_UNROLLED >= layer.batch else _looped)(compute, layer, images, arrays)


def kernel_gradient_in_turns(form: Callable, layer: Layer, aim: int, x: jax.Array, y: jax.Array) -> jax.Array:
    """The sum of `form(layer, x, y)` on about `aim` images at a time."""

    def compute(few: Layer, arrays: Arrays) -> Results:
        return {"kernel_gradient": form(few, **arrays)}

    images = images_at_once(layer.batch, max(aim, 1))
    return in_turns(compute, layer, images, {"x": x, "y": y})["kernel_gradient"]
