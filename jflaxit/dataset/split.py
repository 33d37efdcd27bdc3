"""Take a validation part out of a training set."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from jflaxit.errors import ConfigError, DataError


def split_indices(n: int, valid_size: float, seed: int, labels: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Split `range(n)` into sorted, disjoint training and validation indices.

    `valid_size` is a fraction of `n` or a count. With `labels`, each class gives its share and keeps
    at least one training sample, unless the classes are too many for that.
    """
    count = _valid_count(n, valid_size)
    generator = np.random.default_rng(seed)
    order = generator.permutation(n)
    if labels is None:
        return np.sort(order[count:]), np.sort(order[:count])
    if np.shape(labels) not in ((n,), (n, 1)):
        raise DataError(f"Stratifying {n} samples needs one label each, not shape {np.shape(labels)}.")
    _, classes, sizes = np.unique(np.ravel(labels), return_inverse=True, return_counts=True)
    order = order[np.argsort(classes[order], kind="stable")]
    rank = np.arange(n) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    size = np.repeat(sizes, sizes)
    # A class's k-th sample is due once that share of the class is to be held out; its last is due last.
    due = (rank + 0.5) / size + (rank == size - 1)
    order = order[np.lexsort((generator.random(n), due))]
    return np.sort(order[count:]), np.sort(order[:count])


def _valid_count(n: int, valid_size: Any) -> int:
    if isinstance(valid_size, Integral) and not isinstance(valid_size, bool) and int(valid_size) >= 0:
        count = int(valid_size)
    elif isinstance(valid_size, Real) and 0 <= float(valid_size) < 1:
        count = max(round(n * float(valid_size)), int(float(valid_size) > 0))
    else:
        raise ConfigError(f"valid_size must be a fraction below 1 or a count of samples, not {valid_size!r}.")
    if count and count >= n:
        raise ConfigError(f"valid_size={valid_size} leaves none of the {n} samples for training. Lower it.")
    return count
