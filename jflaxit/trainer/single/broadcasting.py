"""Catches a loss that compares every output with every target."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jflaxit.errors import HookError


@contextmanager
def pairing_by_sample(output: Any, target: Any) -> Iterator[None]:
    """If one has the shape (N, 1) and the other (N,), arrays of those two shapes may not meet inside."""
    flat, column = sorted((getattr(each, "shape", ()) for each in (output, target)), key=len)
    if len(flat) != 1 or column != (*flat, 1) or flat == (1,):
        yield
        return
    promotion = "Following NumPy automatic rank promotion"
    pair = "|".join(re.escape(f"{a} {b}") for a, b in [(flat, column), (column, flat)])
    with warnings.catch_warnings(), jax.numpy_rank_promotion("warn"):
        warnings.filterwarnings("ignore", promotion)
        warnings.filterwarnings("error", f"{promotion}.*({pair})")
        try:
            yield
        except UserWarning as warning:
            if not str(warning).startswith(promotion):
                raise
            raise HookError(
                f"self.output has the shape {output.shape} and self.ground_truth {target.shape}, and a hook "
                f"combines those shapes into {flat * 2}: every output with every target. Use "
                "self.output.reshape(self.ground_truth.shape) or, if all pairs are meant, add an axis."
            ) from warning
