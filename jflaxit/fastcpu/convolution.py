"""Which form computes a convolution, decided from its shapes alone."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jflaxit.fastcpu import depthwise, direct, grouped, patches, winograd
from jflaxit.fastcpu.layer import Layer, Product, exchange_channels, mirror, recognize

# Each tap is an operation to compile, and patches take as many times the input's memory as there are taps.
_MAX_TAPS, _MAX_SCRATCH_ELEMENTS = 49, 1 << 24
_THIN = 4


def _winograd_wins(layer: Layer) -> bool:
    if not winograd.fits(layer):
        return False
    rows, columns = map(winograd.tiling, layer.plane)
    points, tiles = rows.points * columns.points, layer.batch * rows.tiles * columns.tiles
    before = layer.phases * layer.before
    if points * max(tiles * before, tiles * layer.after, before * layer.after) > _MAX_SCRATCH_ELEMENTS:
        return False
    # In multiply-adds of a matrix product, fitted to timings of all three products of a layer. A value's
    # transform costs a few passes through memory and a row of each axis's matrix.
    transform = (50 + 0.75 * (layer.rows.inputs + layer.columns.inputs)) * (1 if layer.phases > 1 else 0.8)
    cost = points * (tiles * (before + layer.after) * transform + before * layer.after * (tiles + 30))
    return cost < 0.85 * layer.positions * layer.taps * layer.before * (layer.after + 12)


def choose(product: Product, may_round_more: bool) -> ModuleType:
    """The module that computes `product` fastest."""
    layer, role, _ = product
    # Only XLA's convolution sends a gradient back through a dilated kernel.
    has_taps = layer.taps <= _MAX_TAPS and not (layer.is_dilated and role == "input_gradient")
    if layer.groups > 1:
        is_depthwise = layer.groups == layer.before and layer.taps <= _MAX_TAPS
        return depthwise if is_depthwise and (has_taps or layer.phases == 1) else grouped
    if patches.is_whole_image(layer) or (has_taps and layer.taps == 1):
        return patches
    if may_round_more and _winograd_wins(layer):
        return winograd
    if not has_taps or layer.positions * layer.taps * layer.before > _MAX_SCRATCH_ELEMENTS:
        return direct
    if layer.before <= _THIN:
        return patches if layer.taps * layer.before <= 100 else direct
    is_small = layer.positions <= max(1024, 64 * layer.batch)
    is_strided_gradient = role == "input_gradient" and layer.phases > 1 and layer.has_even_phases
    return patches if is_small and is_strided_gradient else direct


def _oriented(product: Product, is_reversed: bool) -> Product:
    """At stride 1 a layer can be read from either end."""
    layer, role, _ = product
    if layer.phases > 1 or patches.is_whole_image(layer):
        return product
    if patches.is_whole_image(layer.mirrored()) or layer.after <= _THIN < layer.before:
        return product.mirrored()
    # A reversed kernel marks an input gradient, which can share work with the layer's other products.
    if is_reversed and role == "forward" and not layer.before <= _THIN < layer.after:
        return product.mirrored()
    return product


def _order(spec: tuple[int, ...], names: str) -> list[int]:
    """An equation's axes in the order of `names`: a and b for the first two of `spec`, s for the others."""
    return [axis for name in names for axis in {"a": spec[:1], "b": spec[1:2], "s": spec[2:]}[name]]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _compute(
    form: ModuleType, product: Product, numbers: Any, is_reversed: bool, dtype: Any, *operands: jax.Array
) -> jax.Array:
    (layer, role, is_mirrored), (lhs, rhs) = product, operands

    def arranged(array: jax.Array, spec: tuple[int, ...], names: str) -> jax.Array:
        array = array.astype(jnp.float32).transpose(_order(spec, names))
        return array if array.ndim == 4 else jnp.expand_dims(array, names.index("s"))

    if role == "kernel_gradient":
        x, y = arranged(lhs, numbers.lhs_spec, "bsa"), arranged(rhs, numbers.rhs_spec, "bsa")
        y = jnp.flip(y, (1, 2)) if is_reversed else y
        w = form.kernel_gradient(layer, *((y, x) if is_mirrored else (x, y)))
        result, names = mirror(w, layer.groups) if is_mirrored else w, "sab"
    else:
        w = arranged(rhs, numbers.rhs_spec, "sba")
        w = jnp.flip(w, (0, 1)) if is_reversed != is_mirrored else w
        w = exchange_channels(w, layer.groups) if is_mirrored else w
        result, names = getattr(form, role)(layer, arranged(lhs, numbers.lhs_spec, "asb"), w), "asb"
    result = result if lhs.ndim == 4 else result.squeeze(names.index("s"))
    return result.transpose(np.argsort(_order(numbers.out_spec, names))).astype(dtype)


def convolution(equation: core.JaxprEqn, makers: dict) -> tuple[Callable, list] | None:
    params, (lhs, rhs) = equation.params, equation.invars
    avals: list[Any] = [lhs.aval, rhs.aval, equation.outvars[0].aval]
    product = recognize([aval.shape for aval in avals], params)
    precision = params["precision"] or ()
    # Anything but a pair names an algorithm, with number formats of its own.
    if product is None or not isinstance(precision, tuple):
        return None
    if any(aval.dtype not in (jnp.float32, jnp.bfloat16) for aval in avals):
        return None
    numbers = params["dimension_numbers"]
    maker = None if isinstance(rhs, core.Literal) else makers.get(rhs)
    is_reversed = False
    if maker and maker.primitive is lax.rev_p and {*maker.params["dimensions"]} == {*numbers.rhs_spec[2:]}:
        is_reversed, rhs = True, maker.invars[0]
    product = _oriented(product, is_reversed)
    form = choose(product, may_round_more=lax.Precision.HIGHEST not in precision)
    return functools.partial(_compute, form, product, numbers, is_reversed, avals[2].dtype), [lhs, rhs]
