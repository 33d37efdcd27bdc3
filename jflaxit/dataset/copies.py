"""Find the samples whose inputs are copies of each other, so that a split can keep them together.

Each finder gives, for every sample, the first that equals it, or None if the samples are to be split singly.
"""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress

import jax
import numpy as np

from jflaxit.dataset.arrays import Arrays
from jflaxit.dataset.collate import inputs_among
from jflaxit.dataset.sources import Indexed

# Inputs that repeat this often on average, and have few possible values, will be repeated by new ones too.
_NATURAL_COPIES, _FEW_INPUTS, _FEW_VALUES = 5, 100, 20
_ELEMENTS_AT_ONCE = 1 << 20
_TAIL_BYTES = 256


def _firsts(keys: np.ndarray) -> np.ndarray:
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[groups]


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def _unless_natural(firsts: np.ndarray, are_categories: Callable[[np.ndarray], bool]) -> np.ndarray | None:
    distinct = np.flatnonzero(firsts == np.arange(len(firsts)))
    repeat = _NATURAL_COPIES * len(distinct) <= len(firsts)
    is_natural = repeat and (len(distinct) <= _FEW_INPUTS or are_categories(distinct))
    return firsts if 1 < len(distinct) < len(firsts) and not is_natural else None


def in_table(count: int, columns: Iterable[Sequence[str]]) -> np.ndarray | None:
    firsts, most_values = np.zeros(count, np.int64), 0
    for column in map(_numbered, columns):
        firsts, most_values = _firsts(firsts * count + column), max(most_values, column.max() + 1)
        if (firsts == np.arange(count)).all():
            break
    return _unless_natural(firsts, lambda _: most_values <= _FEW_VALUES)


def _checksums(array: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """64 bits for each row. Two rows that share them by chance only stay together."""
    if array.dtype == object:
        array = _numbered(map(repr, array.tolist()))
    word = np.dtype(np.uint8 if array.itemsize % 4 else np.uint32)
    width = math.prod(array.shape[1:]) * array.itemsize // word.itemsize
    weights = generator.integers(1 << 64, size=width, dtype=np.uint64)
    parts = np.array_split(array, min(len(array), array.size // _ELEMENTS_AT_ONCE + 1))
    return np.concatenate(
        [np.ascontiguousarray(part).reshape(len(part), -1).view(word) @ weights for part in parts]
    )


def in_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    def are_categories(rows: np.ndarray) -> bool:
        tables = (array[rows].reshape(len(rows), -1) for array in arrays)
        return all(len(set(column.tolist())) <= _FEW_VALUES for table in tables for column in table.T)

    generator = np.random.default_rng(0)
    sums = np.sum([_checksums(array, generator) for array in arrays], axis=0)
    return _unless_natural(_firsts(sums), are_categories)


def in_source(source: Indexed) -> np.ndarray | None:
    """Only arrays are compared. Any other dataset would have to be read, and may draw its samples."""
    if not isinstance(source.dataset, Arrays) or not len(source):
        return None
    rows = slice(None) if source.rows is None else source.rows
    return in_arrays(
        [np.asarray(array)[rows] for array in jax.tree.leaves(inputs_among(source.dataset.arrays))]
    )


def _tail(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
        return file.read(_TAIL_BYTES)


def _digest(path: str) -> bytes:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha1").digest()


def in_files(paths: Sequence[str]) -> np.ndarray | None:
    """Only files of equal size are opened, and only those that also end alike are read."""
    keys: list[Hashable] = [None] * len(paths)
    for look_at in (os.path.getsize, _tail, _digest):
        counts = Counter(keys)
        for row, key in enumerate(keys):
            if counts[key] > 1:
                keys[row] = row  # A file that cannot be read is reported when it is decoded.
                with suppress(OSError):
                    keys[row] = key, hash(look_at(paths[row]))
    return _unless_natural(_firsts(_numbered(keys)), lambda _: False)


def in_either(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    """Samples stay together if either finder, or a chain of both, joins them."""
    if first is None or second is None:
        return second if first is None else first
    from scipy.sparse import coo_array, csgraph

    count = len(first)
    links = coo_array(
        (np.ones(2 * count), (np.tile(np.arange(count), 2), np.r_[first, second])), (count, count)
    )
    return _unless_natural(_firsts(csgraph.connected_components(links)[1]), lambda _: False)
