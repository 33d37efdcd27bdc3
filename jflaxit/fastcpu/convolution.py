"""Replaces a convolution, in whatever layout, by the form that `choice` picks for it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jflaxit.fastcpu import batch_last, choice, grouped, recasting, volumes, winograd
from jflaxit.fastcpu.choice import Form
from jflaxit.fastcpu.dilation import undilated
from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.layer import Layer, Product, Role, exchange_channels, mirror, recognize
from jflaxit.fastcpu.tiles import kernel_to_points
from jflaxit.fastcpu.windows import pad


def _order(spec: tuple[int, ...], names: str) -> list[int]:
    """An equation's axes in the order of `names`: a and b for the first two of `spec`, s for the others."""
    return [axis for name in names for axis in {"a": spec[:1], "b": spec[1:2], "s": spec[2:]}[name]]


class _Equation(NamedTuple):
    """All that is static about a convolution."""

    forms: tuple[Form, ...]
    product: Product
    numbers: Any
    #: Whether its second operand is to be reversed in space.
    is_reversed: bool
    dtype: Any
    #: For each axis of the kernel, the taps at either end that the product's layer leaves out.
    idle_taps: tuple[tuple[int, int], ...]

    @property
    def operands(self) -> list[tuple[str, tuple[int, ...], str]]:
        """For each: which of the layer's arrays it is, its axes, and their order in that array."""
        lhs, rhs, _ = self.numbers
        if self.product.role != "kernel_gradient":
            return [("x" if self.product.role == "forward" else "y", lhs, "asb"), ("w", rhs, "sba")]
        first, second = "yx" if self.product.is_mirrored else "xy"
        return [(first, lhs, "bsa"), (second, rhs, "bsa")]

    def arranged(self, *operands: jax.Array) -> dict[str, jax.Array]:
        layer, _, is_mirrored = self.product
        arrays = {}
        for array, (name, spec, axes) in zip(operands, self.operands, strict=True):
            array = array.astype(jnp.float32).transpose(_order(spec, axes))
            arrays[name] = array if array.ndim == 4 else jnp.expand_dims(array, axes.index("s"))
        if name == "w":
            # In this order a layer's forward pass and input gradient come to share the result.
            w = exchange_channels(arrays["w"], layer.groups) if is_mirrored else arrays["w"]
            w = jnp.flip(w, (0, 1)) if self.is_reversed != is_mirrored else w
            arrays["w"] = pad(w, [(-start, -end) for start, end in self.idle_taps])
        elif self.is_reversed:
            arrays[name] = jnp.flip(arrays[name], (1, 2))
        return arrays

    def placed(self, result: jax.Array) -> jax.Array:
        """From the layer's layout to the equation's."""
        layer, role, is_mirrored = self.product
        axes = "sab" if role == "kernel_gradient" else "asb"
        if role == "kernel_gradient":
            result = pad(result, self.idle_taps)
            result = mirror(result, layer.groups) if is_mirrored else result
        result = result if len(self.numbers.out_spec) == 4 else result.squeeze(axes.index("s"))
        return result.transpose(np.argsort(_order(self.numbers.out_spec, axes))).astype(self.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jitted(forms: tuple[Form, ...], layer: Layer, roles: tuple[Role, ...], arrays: dict) -> list:
    if forms[0] is winograd:
        return winograd.products(layer, roles, **arrays)
    if forms[0] is grouped:
        return [
            grouped.product(
                lambda bundle, **own: _products(forms[1:], bundle, roles, own)[0], layer, roles[0], **arrays
            )
        ]
    return [getattr(forms[0], roles[0])(layer, **arrays)]


def _products(forms: tuple[Form, ...], layer: Layer, roles: tuple[Role, ...], arrays: dict) -> list:
    if isinstance(recast := forms[0], recasting.Recast):
        return recasting.products(
            recast, functools.partial(_products, forms[1:], recast.layer, roles), roles, arrays
        )
    if forms[0] is winograd and "w" in arrays:
        # By itself, so that a predictor can do it once for all batches.
        arrays = arrays | {"w": kernel_to_points(undilated(layer), arrays["w"])}
    return _jitted(forms, layer, roles, arrays)


def _compute(equations: tuple[_Equation, ...], *operands: jax.Array) -> Any:
    """One product, or two that Winograd's form computes together."""
    arrays: dict[str, jax.Array] = {}
    for index, equation in enumerate(equations):
        arrays |= equation.arranged(*operands[2 * index : 2 * index + 2])
    roles = tuple(equation.product.role for equation in equations)
    results = _products(equations[0].forms, equations[0].product.layer, roles, arrays)
    return [equation.placed(result) for equation, result in zip(equations, results, strict=True)]


def _may_replace(equation: core.JaxprEqn) -> bool:
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    is_usual = all(aval.size and aval.dtype in (jnp.float32, jnp.bfloat16) for aval in avals)
    # Anything but a pair names an algorithm, with number formats of its own.
    return is_usual and isinstance(equation.params["precision"] or (), tuple)


def _unreversed(equation: core.JaxprEqn, graph: Graph) -> tuple[bool, list]:
    """Whether the second operand is an array reversed in space, and the operands before that."""
    lhs, rhs = equation.invars
    maker, spatial = graph.maker(rhs), equation.params["dimension_numbers"].rhs_spec[2:]
    if maker and maker.primitive is lax.rev_p and {*maker.params["dimensions"]} == {*spatial}:
        return True, [lhs, maker.invars[0]]
    return False, [lhs, rhs]


def _understood(equation: core.JaxprEqn, graph: Graph) -> tuple[_Equation, list] | None:
    params = equation.params
    avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not (product := recognize([aval.shape for aval in avals], params)):
        return None
    is_reversed, operands = _unreversed(equation, graph)
    product = choice.oriented(product, is_reversed)
    idle_taps = (*(axis.idle_taps for axis in product.layer.plane), (0, 0), (0, 0))
    product = product._replace(layer=choice.trimmed(product.layer))
    may_round_more = lax.Precision.HIGHEST not in (params["precision"] or ())
    forms = choice.forms_for(product, may_round_more, any(map(graph.order, operands)))
    return _Equation(
        forms, product, params["dimension_numbers"], is_reversed, avals[2].dtype, idle_taps
    ), operands


def _share_an_operand(first: tuple[_Equation, list], second: tuple[_Equation, list]) -> bool:
    """Whether they are a layer's two gradients, from the same array in the same layout."""
    (images, image_operands), (kernel, kernel_operands) = sorted(
        [first, second], key=lambda each: each[0].product.role == "kernel_gradient"
    )
    if images.product.role == "kernel_gradient" or kernel.product.role != "kernel_gradient":
        return False
    if (images.forms, images.product.layer) != (kernel.forms, kernel.product.layer) or kernel.is_reversed:
        return False
    name, spec, axes = images.operands[0]
    return any(
        atom is image_operands[0] and (its_name, _order(its_spec, its_axes)) == (name, _order(spec, axes))
        for atom, (its_name, its_spec, its_axes) in zip(kernel_operands, kernel.operands, strict=True)
    )


def _with_batch_last(equation: _Equation, atoms: list, graph: Graph) -> Replacement:
    def compute(*operands: jax.Array) -> Any:
        arrays = list(operands)
        for at, (name, spec, axes) in enumerate(equation.operands):
            if name != "w" and not graph.order(atoms[at]):
                arrays[at] = batch_last.moved(arrays[at], batch_last.stored_order(_order(spec, axes)))
        return _compute((equation,), *arrays)

    order = batch_last.stored_order(_order(equation.numbers.out_spec, "asb"))
    return Replacement(compute, atoms, order=None if equation.product.role == "kernel_gradient" else order)


def convolution(equation: core.JaxprEqn, graph: Graph) -> Replacement | None:
    if not _may_replace(equation):
        return None
    if volumes.fits(equation):
        return Replacement(functools.partial(volumes.by_planes, equation), equation.invars, is_final=False)
    if (mine := _understood(equation, graph)) is None:
        return None
    if mine[0].forms == (batch_last,):
        return _with_batch_last(*mine, graph)
    shares = mine[0].forms[-1] is winograd and grouped not in mine[0].forms
    neighbours = [user for atom in mine[1] for user in graph.users(atom)] if shares else []
    for other in neighbours:
        if other.primitive is not equation.primitive or graph.is_computed(other.outvars[0]):
            continue
        theirs = _understood(other, graph) if _may_replace(other) else None
        if theirs and all(map(graph.is_computed, theirs[1])) and _share_an_operand(mine, theirs):
            return Replacement(
                functools.partial(_compute, (mine[0], theirs[0])), mine[1] + theirs[1], other.outvars
            )
    return Replacement(functools.partial(_compute, (mine[0],)), mine[1])
