"""A grouped layer's products as a few dense ones. Small groups are bundled under a block-diagonal kernel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jflaxit.fastcpu import direct
from jflaxit.fastcpu.layer import Layer, Role

# Each is compiled by itself.
_MAX_BUNDLES = 16


def bundles(layer: Layer) -> tuple[int, Layer]:
    most = min(max(max(layer.before, layer.after) // direct.CHANNELS, 1), _MAX_BUNDLES)
    count = max(n for n in range(1, most + 1) if layer.groups % n == 0)
    return count, layer._replace(before=layer.before // count, after=layer.after // count, groups=1)


def _diagonal(layer: Layer, bundle: Layer) -> jax.Array:
    """Whether an output channel belongs to a group of its bundle: by group, 1 and channel."""
    group_of = jnp.arange(bundle.after) // (layer.after // layer.groups)
    return group_of == jnp.arange(bundle.after * layer.groups // layer.after)[:, None, None]


def product(dense: Callable[..., jax.Array], layer: Layer, role: Role, **arrays: jax.Array) -> jax.Array:
    """`dense(bundle, **arrays)` computes the same product of one bundle."""
    count, bundle = bundles(layer)
    diagonal, parts = _diagonal(layer, bundle), []
    for pieces in zip(*(jnp.split(array, count, -1) for array in arrays.values()), strict=True):
        own = dict(zip(arrays, pieces, strict=True))
        if role == "kernel_gradient":
            whole = dense(bundle, **own)
            whole = whole.reshape(*whole.shape[:2], len(diagonal), -1, bundle.after)
            parts.append(jnp.where(diagonal, whole, 0).sum(2))
        else:
            own["w"] = jnp.where(diagonal, own["w"][:, :, None], 0).reshape(bundle.kernel_shape)
            parts.append(dense(bundle, **own))
    return jnp.concatenate(parts, -1)
