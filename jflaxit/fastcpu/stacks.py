"""Stacks of matrix products. XLA's routine runs at half speed where a result's row is a single vector."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.transposing import in_row_order
from jflaxit.fastcpu.windows import TERMS, VECTOR, total, written_out

_BLOCK_ROWS, _MOST_BLOCKS, _LONG_STACK = 256, 256, 1024

# Mixed precision leaves these products alone: the way back from Winograd's points would magnify its rounding.
exact_product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def times(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`."""
    if w.shape[2] != VECTOR or w.shape[1] > TERMS:
        return exact_product("pti,pio->pto", x, w)
    w = in_row_order(w)
    return written_out(total(x[..., i, None] * w[:, None, i] for i in range(w.shape[1])))


def by_blocks(x: jax.Array, y: jax.Array, precision: Any) -> jax.Array:
    """`x.mT @ y`. A block of rows is transposed within the cache, by any core."""
    (*stack, rows, left), right = x.shape, y.shape[-1]
    least = max(_BLOCK_ROWS, 2 * left * right // (left + right))  # Its product must be smaller than it.
    blocks = next((n for n in range(min(rows // least, _MOST_BLOCKS), 1, -1) if rows % n == 0), 1)
    if blocks > 1:
        x, y = (written_out(each).reshape(-1, rows // blocks, each.shape[-1]) for each in (x, y))
    # Otherwise XLA would exchange the operands to spare a transposition of the result.
    product = written_out(jnp.einsum("...ra,...rb->...ab", x, y, precision=precision))
    return product.reshape(*stack, blocks, left, right).sum(-3) if blocks > 1 else product


def transposed_times(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x.mT @ y`."""
    if y.shape[2] != VECTOR or x.shape[2] > TERMS or x.shape[1] % TERMS:
        is_long = x.shape[1] >= _LONG_STACK
        return by_blocks(x, y, lax.Precision.HIGHEST) if is_long else exact_product("pta,ptb->pab", x, y)
    x, y = (each.reshape(len(each), -1, TERMS, each.shape[2]) for each in (x, y))
    return written_out(total(x[:, :, t, :, None] * y[:, :, t, None] for t in range(TERMS))).sum(1)
