"""A layer's products with fewer multiplications, by Toom-Cook (Winograd) filtering.

At each of the points that `tiles` evaluates at, the convolution is one matrix product over the channels.
"""

import functools
import math
from collections.abc import Sequence

import jax

from jflaxit.fastcpu import stacks
from jflaxit.fastcpu.dilation import apart, together, undilated
from jflaxit.fastcpu.layer import Layer, Role
from jflaxit.fastcpu.tiles import (
    from_points,
    kernel_from_points,
    most_points,
    tilings,
    to_points,
)
from jflaxit.fastcpu.turns import Arrays, Results, images_at_once, in_turns

# A turn's transforms should stay in the cache, but its product needs enough rows to be fast.
_ELEMENTS_AT_ONCE, _MIN_ROWS = 1 << 20, 256


def fits(layer: Layer) -> bool:
    if layer.is_dilated:
        return layer.phases == 1 and fits(undilated(layer))
    return all(axis.shifts <= most_points(layer, axis) - 2 for axis in layer.plane)


def points_and_tiles(layer: Layer) -> tuple[int, int]:
    """Of one image."""
    both = tilings(layer, True)
    return math.prod(each.points for each in both), math.prod(each.tiles for each in both)


def _images(layer: Layer) -> int:
    points, tiles = points_and_tiles(layer)
    elements = points * tiles * (layer.phases * layer.before + layer.after)
    aim = max(_ELEMENTS_AT_ONCE // elements, -(-_MIN_ROWS // tiles))
    return images_at_once(layer.batch, aim)


def _at_points(roles: Sequence[Role], is_transposed: bool, layer: Layer, arrays: Arrays) -> Results:
    """The kernel is given, and its gradient returned, at the points."""
    at = {name: to_points(layer, name == "x", arrays[name]) for name in "xy" if name in arrays}
    results: Results = {}
    if "forward" in roles:
        results["forward"] = from_points(layer, False, stacks.times(at["x"], arrays["w"]))
    if "input_gradient" in roles:
        results["input_gradient"] = from_points(layer, True, stacks.times(at["y"], arrays["w"].mT))
    if "kernel_gradient" in roles:
        left, right = "yx" if is_transposed else "xy"
        results["kernel_gradient"] = stacks.transposed_times(at[left], at[right])
    return results


def products(layer: Layer, roles: Sequence[Role], **arrays: jax.Array) -> list[jax.Array]:
    """Several of a layer's products at once, which share the transforms. `w` is given at the points."""
    if layer.is_dilated:
        arrays |= {name: apart(layer, name == "x", arrays[name]) for name in "xy" if name in arrays}
        parts = zip(roles, products(undilated(layer), roles, **arrays), strict=True)
        return [
            part if role == "kernel_gradient" else together(layer, role != "forward", part)
            for role, part in parts
        ]
    images = _images(layer)
    # The left operand of a kernel gradient's product is copied, so in a long one it is the narrower.
    is_transposed = layer.after < layer.phases * layer.before <= images * points_and_tiles(layer)[1]
    results = in_turns(functools.partial(_at_points, roles, is_transposed), layer, images, arrays)
    if "kernel_gradient" in roles:
        results["kernel_gradient"] = kernel_from_points(layer, results["kernel_gradient"], is_transposed)
    return [results[role] for role in roles]
