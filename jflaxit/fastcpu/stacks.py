"""Stacks of matrix products. XLA's routine runs at half speed where a result's row is a single vector."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jflaxit.fastcpu.transposing import in_row_order
from jflaxit.fastcpu.windows import TERMS, VECTOR, total, written_out

# Mixed precision leaves these products alone: the way back from Winograd's points would magnify its rounding.
exact_product = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def times(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w`."""
    if w.shape[2] != VECTOR or w.shape[1] > TERMS:
        return exact_product("pti,pio->pto", x, w)
    w = in_row_order(w)
    return written_out(total(x[..., i, None] * w[:, None, i] for i in range(w.shape[1])))


def transposed_times(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x.mT @ y`."""
    if y.shape[2] != VECTOR or x.shape[2] > TERMS or x.shape[1] % TERMS:
        return exact_product("pta,ptb->pab", x, y)
    x, y = (each.reshape(len(each), -1, TERMS, each.shape[2]) for each in (x, y))
    return written_out(total(x[:, :, t, :, None] * y[:, :, t, None] for t in range(TERMS))).sum(1)
