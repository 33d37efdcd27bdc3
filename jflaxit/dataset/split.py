"""Take a validation part out of a training set."""

from collections.abc import Hashable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from jflaxit.errors import ConfigError, DataError

# Where rows repeat this often on average, they have few possible values, and new ones will repeat them too.
_MOST_COPIES = 5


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


def originals(n: int, columns: Iterable[Iterable[Hashable]]) -> np.ndarray:
    """For each of `n` rows, the first that equals it in every column."""
    firsts = rows = list(range(n))
    for index, column in enumerate(columns):
        seen: dict[Hashable, int] = {}
        keys = zip(firsts, column, strict=True) if index else column
        firsts = [seen.setdefault(key, row) for row, key in enumerate(keys)]
        if firsts == rows:
            break
    return np.array(firsts, int)


def split_with_copies(
    firsts: np.ndarray, valid_size: float, seed: int, labels: Any
) -> tuple[np.ndarray, np.ndarray]:
    """`split_indices`, with each copy of a row on the side of its `originals`."""
    n, distinct = len(firsts), np.unique(firsts)
    if not max(n / _MOST_COPIES, 1) < len(distinct) < n or not (count := _valid_count(n, valid_size)):
        return split_indices(n, valid_size, seed, labels)
    count = min(max(round(count * len(distinct) / n), 1), len(distinct) - 1)
    _, held = split_indices(len(distinct), count, seed, None if labels is None else labels[distinct])
    is_held = np.isin(firsts, distinct[held])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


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
