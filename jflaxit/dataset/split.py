"""Take a validation part out of a training set."""

import zlib
from numbers import Integral, Real
from typing import Any

import numpy as np

from jflaxit.errors import ConfigError, DataError


def split_indices(
    n: int, valid_size: float, seed: int, labels: Any = None, originals: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split `range(n)` into sorted, disjoint training and validation indices.

    `valid_size` is a fraction of `n` or a count. With `labels`, each class gives its share and keeps
    at least one training sample, unless the classes are too many for that. Samples with equal `originals`
    stay on one side, unless that would take a whole class.
    """
    count = _valid_count(n, valid_size)
    if labels is not None and np.shape(labels) not in ((n,), (n, 1)):
        raise DataError(f"Stratifying {n} samples needs one label each, not shape {np.shape(labels)}.")
    labels = None if labels is None else np.ravel(labels)
    if originals is not None and count:
        distinct, sizes = np.unique(originals, return_counts=True)
        classes = None if labels is None else labels[distinct]
        spare = _order(len(distinct), seed, classes)[: -1 if classes is None else -len(np.unique(classes))]
        if len(spare):
            is_held = np.isin(originals, distinct[_filling(count, spare, sizes) or spare[:1]])
            return np.flatnonzero(~is_held), np.flatnonzero(is_held)
    order = _order(n, seed, labels)
    return np.sort(order[count:]), np.sort(order[:count])


def checksum_of(indices: np.ndarray, values: Any = ()) -> int:
    """Of the values only the first few count, and not their last digits, in which machines differ."""
    first = np.ravel(values)[:64]
    shown = [f"{value:.3g}" for value in first.tolist()] if first.dtype.kind in "biuf" else []
    return zlib.crc32(str(shown).encode(), zlib.crc32(indices.astype("<i8")))


def _filling(room: int, groups: np.ndarray, sizes: np.ndarray) -> list[int]:
    """Each of the groups in turn that still fits."""
    taken = []
    for group, size in zip(groups.tolist(), sizes[groups].tolist(), strict=True):
        if size <= room:
            taken.append(group)
            room -= size
    return taken


def _order(n: int, seed: int, labels: np.ndarray | None) -> np.ndarray:
    """The order in which samples are held out."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(n)
    if labels is None:
        return order
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order = order[np.argsort(classes[order], kind="stable")]
    rank = np.arange(n) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    size = np.repeat(sizes, sizes)
    # A class's k-th sample is due once that share of the class is to be held out; its last is due last.
    due = (rank + 0.5) / size + (rank == size - 1)
    return order[np.lexsort((generator.random(n), due))]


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
