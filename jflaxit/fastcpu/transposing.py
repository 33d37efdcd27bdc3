"""Transpositions that are really carried out, and are not slowed by the cache."""

import jax

from jflaxit.fastcpu.windows import VECTOR, written_out

# Rows whose length is a multiple of this compete for a few places in the cache.
_CLASHING = 128


def in_row_order(x: jax.Array) -> jax.Array:
    """`written_out`, where XLA cannot choose another order for the axes."""
    return written_out(x.ravel()).reshape(x.shape)


def transposed(x: jax.Array) -> jax.Array:
    """`x.mT`, stored as that."""
    *others, rows, columns = x.shape
    if columns % _CLASHING == 0 and rows > VECTOR:
        x = in_row_order(x.reshape(*others, rows, -1, VECTOR).swapaxes(-3, -2))
    return in_row_order(x.mT).reshape(*others, columns, rows)
