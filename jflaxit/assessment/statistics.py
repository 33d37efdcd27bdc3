"""A set's features, summed up in one pass and bounded memory, and the distances between two sets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jflaxit.errors import DataError

if TYPE_CHECKING:
    from jflaxit.assessment.extractors import FeatureExtractor

MAX_FEATURES = 8192
KID_SAMPLES = 10_000
_BLOCK = 1024  # Rows per matrix product.


@dataclass(frozen=True, eq=False)
class FeatureStatistics:
    """All that FID and KID need of one set. Made by `feature_statistics`.

    Attributes:
        count: The number of samples.
        mean: The features' mean, in float64.
        covariance: Their unbiased covariance, in float64.
        sample: For KID, the features of all samples, or of a seeded draw of 10,000.
        extractor: What made the features.
        value_range: The range of the set's float images, which a set compared with it then shares.
        weights: A checksum of the extractor's, if it is a network.
    """

    count: int
    mean: np.ndarray = field(repr=False)
    covariance: np.ndarray = field(repr=False)
    sample: np.ndarray = field(repr=False)
    extractor: FeatureExtractor = field(repr=False)
    value_range: tuple[float, float] | None
    weights: int = field(default=0, repr=False)

    def frechet_distance(self, other: FeatureStatistics) -> float:
        """The squared Frechet distance between the two Gaussians.

        With covariances A'A and B'B, the trace of the square root of their product is the sum of the singular
        values of AB'. That is real by construction, however few the samples.
        """
        cross = np.linalg.svdvals(self._factor @ other._factor.T).sum()
        spread = np.trace(self.covariance) + np.trace(other.covariance) - 2 * cross
        return max(0.0, float(np.square(self.mean - other.mean).sum() + spread))

    def kernel_distance(self, other: FeatureStatistics) -> float:
        """The unbiased squared maximum mean discrepancy under the kernel (x.y / d + 1) ** 3."""
        cross = sum(_kernel(x, y).sum() for x in _blocks(self.sample) for y in _blocks(other.sample))
        return float(self._similarity + other._similarity - 2 * cross / len(self.sample) / len(other.sample))

    @cached_property
    def _factor(self) -> np.ndarray:
        """A with A'A the covariance, and as many rows as that has rank."""
        from scipy.linalg.lapack import dpstrf

        upper, pivots, rank, _ = dpstrf(self.covariance)
        return np.triu(upper[:rank])[:, np.argsort(pivots)]

    @cached_property
    def _similarity(self) -> float:
        """The mean kernel value between two different samples of this set."""
        total = 0.0
        for index, x in enumerate(_blocks(self.sample)):
            within = _kernel(x, x)
            total += within.sum() - np.trace(within)
            total += 2 * sum(_kernel(x, y).sum() for y in _blocks(self.sample[: index * _BLOCK]))
        return total / len(self.sample) / (len(self.sample) - 1)


def _blocks(features: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(features), _BLOCK):
        yield features[start : start + _BLOCK].astype(np.float64)


def _kernel(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    base = x @ y.T / x.shape[1] + 1
    return base * base * base


def summarize(batches: Iterable[np.ndarray]) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The count, mean, covariance and KID sample of a stream of (N, d) features."""
    count, mean, scatter = 0, np.zeros(()), np.zeros(())
    reservoir = _Reservoir()
    for block in _joined(batches):
        reservoir.add(block)
        # Blocks are merged about their own means (Chan et al.), which loses no digits to a large offset.
        centred = block.astype(np.float64)
        block_mean = centred.mean(axis=0)
        centred -= block_mean
        shift, total = block_mean - mean, count + len(block)
        rows = np.vstack([centred, shift * np.sqrt(count * len(block) / total)])
        scatter = scatter + rows.T @ rows
        count, mean = total, mean + shift * (len(block) / total)
    if count < 2:
        raise DataError(
            f"A score needs at least 2 samples in each set, but one has {count}. "
            "A generator can be used only once; make a new one, or reuse its feature_statistics."
        )
    return count, mean, scatter / (count - 1), reservoir.rows()


def _joined(batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    waiting: list[np.ndarray] = []
    rows = 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch)
        if rows >= _BLOCK:
            yield np.concatenate(waiting)
            waiting, rows = [], 0
    if waiting:
        yield np.concatenate(waiting)


class _Reservoir:
    """A uniform draw of `KID_SAMPLES` rows from a stream, the same however the stream is cut."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)
        self._rows: list[np.ndarray] = []
        self._seen = 0

    def add(self, block: np.ndarray) -> None:
        positions = np.arange(self._seen, self._seen + len(block))
        slots = (self._random.random(len(block)) * (positions + 1)).astype(np.int64)
        room = max(0, KID_SAMPLES - self._seen)
        self._rows.extend(block[:room])
        for index in room + np.flatnonzero(slots[room:] < KID_SAMPLES):
            self._rows[slots[index]] = block[index].copy()  # A view would keep its whole block alive.
        self._seen += len(block)

    def rows(self) -> np.ndarray:
        return np.stack(self._rows)
