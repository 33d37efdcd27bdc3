"""A layer's products with fewer multiplications, by Toom-Cook (Winograd) filtering.

At each of the points that `tiles` evaluates at, the convolution is one matrix product over the channels.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.layer import Layer, Role
from jflaxit.fastcpu.tiles import from_points, kernel_matrix, most_points, tilings, to_points
from jflaxit.fastcpu.windows import pad

# A few images at a time keep their transforms in the cache, but a product needs enough rows to be fast.
_CACHED_ELEMENTS, _MIN_ROWS = 1 << 21, 256
# Mixed precision leaves these alone: the way back from the points would magnify its rounding.
_product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def fits(layer: Layer) -> bool:
    return not layer.is_dilated and all(axis.shifts <= most_points(layer, axis) - 2 for axis in layer.plane)


def points_and_tiles(layer: Layer) -> tuple[int, int]:
    """Of one image."""
    both = tilings(layer, True)
    return math.prod(each.points for each in both), math.prod(each.tiles for each in both)


def images_at_once(layer: Layer) -> int:
    points, tiles = points_and_tiles(layer)
    elements = points * tiles * (layer.phases * layer.before + layer.after)
    aim = max(_CACHED_ELEMENTS // elements, -(-_MIN_ROWS // tiles))
    if layer.batch <= 2 * aim:
        return layer.batch
    # The last few are filled up with blank images.
    return min(range(-(-aim * 2 // 3), aim * 3 // 2 + 1), key=lambda n: (-layer.batch % n, abs(n - aim)))


def _at_points(layer: Layer, roles: Sequence[Role], arrays: dict[str, jax.Array]) -> dict[Role, jax.Array]:
    """The kernel is given, and its gradient returned, at the points."""
    x, y = (to_points(layer, name == "x", arrays[name]) if name in arrays else None for name in "xy")
    results: dict[Role, jax.Array] = {}
    if "forward" in roles:
        results["forward"] = from_points(layer, False, _product("pti,pio->pto", x, arrays["w"]))
    if "input_gradient" in roles:
        results["input_gradient"] = from_points(layer, True, _product("pto,pio->pti", y, arrays["w"]))
    if "kernel_gradient" in roles:
        results["kernel_gradient"] = _product("pti,pto->pio", x, y)
    return results


def _in_turns(layer: Layer, roles: Sequence[Role], arrays: dict[str, jax.Array]) -> dict[Role, jax.Array]:
    few = layer._replace(batch=images_at_once(layer))
    if few == layer:
        return _at_points(layer, roles, arrays)
    widths = [(0, -layer.batch % few.batch), (0, 0), (0, 0), (0, 0)]
    stacks = {k: pad(v, widths).reshape(-1, few.batch, *v.shape[1:]) for k, v in arrays.items() if k != "w"}

    def turn(gradient: jax.Array, images: dict[str, jax.Array]) -> tuple[jax.Array, dict[Role, jax.Array]]:
        results = _at_points(few, roles, arrays | images)
        return gradient + results.pop("kernel_gradient", 0), results

    shape = (points_and_tiles(layer)[0], layer.phases * layer.before, layer.after)
    gradient, parts = lax.scan(
        turn, jnp.zeros(shape if "kernel_gradient" in roles else (), "float32"), stacks
    )
    results = {role: part.reshape(-1, *part.shape[2:])[: layer.batch] for role, part in parts.items()}
    return results | {"kernel_gradient": gradient}


def products(layer: Layer, roles: Sequence[Role], **arrays: jax.Array) -> list[jax.Array]:
    """Several of a layer's products at once, which share the transforms of `x`, `y` and `w`."""
    matrix = kernel_matrix(layer)
    if "w" in arrays:
        w = _product("pt,tk->pk", matrix, arrays["w"].reshape(layer.taps, -1))
        arrays["w"] = w.reshape(-1, layer.phases * layer.before, layer.after)
    results = _in_turns(layer, roles, arrays)
    if "kernel_gradient" in roles:
        gradient = _product("tp,pk->tk", matrix.T, results["kernel_gradient"].reshape(len(matrix), -1))
        results["kernel_gradient"] = gradient.reshape(layer.kernel_shape)
    return [results[role] for role in roles]
