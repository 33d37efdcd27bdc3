"""A grouped layer's products as a few dense ones. Small groups are bundled under a block-diagonal kernel."""

import jax
import jax.numpy as jnp

from jflaxit.fastcpu import direct
from jflaxit.fastcpu.layer import Layer

# Each is compiled by itself.
_MAX_BUNDLES = 16


def _bundles(layer: Layer) -> tuple[int, Layer]:
    most = min(max(max(layer.before, layer.after) // direct.CHANNELS, 1), _MAX_BUNDLES)
    count = max(n for n in range(1, most + 1) if layer.groups % n == 0)
    return count, layer._replace(before=layer.before // count, after=layer.after // count, groups=1)


def _diagonal(layer: Layer, bundle: Layer) -> jax.Array:
    """Whether an output channel belongs to a group of its bundle: by group, 1 and channel."""
    group_of = jnp.arange(bundle.after) // (layer.after // layer.groups)
    return group_of == jnp.arange(bundle.after * layer.groups // layer.after)[:, None, None]


def _apply(role: str, layer: Layer, images: jax.Array, w: jax.Array) -> jax.Array:
    count, bundle = _bundles(layer)
    diagonal, parts = _diagonal(layer, bundle), []
    for channels, kernel in zip(jnp.split(images, count, -1), jnp.split(w, count, -1), strict=True):
        dense = jnp.where(diagonal, kernel[:, :, None], 0).reshape(bundle.kernel_shape)
        parts.append(getattr(direct, role)(bundle, channels, dense))
    return jnp.concatenate(parts, -1)


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    return _apply("forward", layer, x, w)


def input_gradient(layer: Layer, y: jax.Array, w: jax.Array) -> jax.Array:
    return _apply("input_gradient", layer, y, w)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    count, bundle = _bundles(layer)
    diagonal, parts = _diagonal(layer, bundle), []
    for pair in zip(jnp.split(x, count, -1), jnp.split(y, count, -1), strict=True):
        dense = direct.kernel_gradient(bundle, *pair)
        parts.append(
            jnp.where(diagonal, dense.reshape(*dense.shape[:2], len(diagonal), -1, bundle.after), 0).sum(2)
        )
    return jnp.concatenate(parts, -1)
