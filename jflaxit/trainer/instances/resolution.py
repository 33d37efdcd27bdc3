"""Changes of resolution that only move pixels. On a CPU they beat strided and transposed convolutions."""

import jax


def fold(images: jax.Array) -> jax.Array:
    """Space to depth: (N, 2H, 2W, C) becomes (N, H, W, 4C)."""
    count, height, width, _ = images.shape
    blocks = images.reshape(count, height // 2, 2, width // 2, -1)
    return blocks.swapaxes(2, 3).reshape(count, height // 2, width // 2, -1)


def unfold(images: jax.Array) -> jax.Array:
    """Depth to space, the inverse of `fold`."""
    count, height, width, _ = images.shape
    blocks = images.reshape(count, height, width, 2, -1)
    return blocks.swapaxes(2, 3).reshape(count, 2 * height, 2 * width, -1)
