"""FID and KID."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jflaxit.assessment.extractors import FeatureExtractor, InceptionExtractor
from jflaxit.assessment.sources import Batches, ValueRange
from jflaxit.assessment.statistics import MAX_FEATURES, FeatureStatistics, summarize
from jflaxit.errors import ConfigError, DataError

_BATCH_SIZE = 32


class Score(float):
    """A float with the `name` to log it under, such as "FID_inception_v3". Only equal names compare."""

    name: str

    def __new__(cls, value: float, name: str = "") -> Score:
        score = super().__new__(cls, value)
        score.name = name
        return score


def FID_score(
    source: Any,
    target: Any,
    extractor: Any = None,
    *,
    value_range: ValueRange | None = None,
    batch_size: int = _BATCH_SIZE,
    max_samples: int | None = None,
) -> Score:
    """The Frechet distance between the features of two sets of images (Heusel et al. 2017). Lower is closer.

    Args:
        source: An array, a folder of image files, an iterable of batches (of a tuple, the first element is
            used), or the result of `feature_statistics`.
        target: Likewise.
        extractor: A function, module, `Model` or `FeatureExtractor`. By default that of the statistics given,
            else Inception-v3.
        value_range: Black and white in float images. By default that of the statistics given, else (-1, 1).
        batch_size: How many samples go through the extractor at once. It does not change the score.
        max_samples: The most samples used of each set: the first of a loader, a seeded draw of the others.
    """
    first, second = _both(source, target, extractor, value_range, batch_size, max_samples)
    return Score(first.frechet_distance(second), f"FID_{first.extractor.name}")


def KID_score(
    source: Any,
    target: Any,
    extractor: Any = None,
    *,
    value_range: ValueRange | None = None,
    batch_size: int = _BATCH_SIZE,
    max_samples: int | None = None,
) -> Score:
    """The kernel distance (Binkowski et al. 2018), with the arguments of `FID_score`.

    Unlike FID it has no bias on small sets, and so may come out slightly below zero.
    """
    first, second = _both(source, target, extractor, value_range, batch_size, max_samples)
    return Score(first.kernel_distance(second), f"KID_{first.extractor.name}")


def feature_statistics(
    source: Any,
    extractor: Any = None,
    *,
    value_range: ValueRange | None = None,
    batch_size: int = _BATCH_SIZE,
    max_samples: int | None = None,
) -> FeatureStatistics:
    """Go through a set once. The result stands for it in any number of `FID_score` and `KID_score` calls."""
    extractor = as_extractor(extractor)
    return _statistics(Batches(source, extractor, value_range, batch_size, max_samples), extractor)


def as_extractor(extractor: Any) -> FeatureExtractor:
    if extractor is None:
        return InceptionExtractor()
    return extractor if isinstance(extractor, FeatureExtractor) else FeatureExtractor(extractor)


def _both(
    source: Any,
    target: Any,
    extractor: Any,
    value_range: ValueRange | None,
    batch_size: int,
    max_samples: int | None,
) -> tuple[FeatureStatistics, FeatureStatistics]:
    ready = [given for given in (target, source) if isinstance(given, FeatureStatistics)]
    extractor = ready[0].extractor if ready and extractor is None else as_extractor(extractor)
    for statistics in ready:
        if not statistics.extractor.same_as(extractor):
            raise ConfigError(
                f"These statistics come from the extractor {statistics.extractor.name!r}, and cannot be "
                f"compared with features from another ({extractor.name!r}). Use one extractor for both sets."
            )
        if statistics.weights != extractor.checksum():
            raise ConfigError(
                f"The weights of {extractor.name!r} have changed since these statistics were made. "
                "Make them anew."
            )
        value_range = statistics.value_range if value_range is None else value_range
        # Only an extractor with a range of its own gets both sets on one scale.
        is_alike = statistics.value_range is None or tuple(statistics.value_range) == tuple(value_range or ())
        if not is_alike and not extractor.needs_unit_range:
            raise ConfigError(
                f"These statistics are of images in {statistics.value_range}, and the other set is in "
                f"{value_range}. Pass that value_range to feature_statistics too."
            )
    # Both are opened before either is read, so that a wrong path does not wait for the other set's features.
    opened = [
        given
        if isinstance(given, FeatureStatistics)
        else Batches(given, extractor, value_range, batch_size, max_samples)
        for given in (source, target)
    ]
    first, second = (_statistics(one, extractor) if isinstance(one, Batches) else one for one in opened)
    if len(first.mean) != len(second.mean):
        raise DataError(
            f"The source has {len(first.mean)} features a sample and the target {len(second.mean)}. "
            "Give both sets the same image size and channels."
        )
    return first, second


def _statistics(batches: Batches, extractor: FeatureExtractor) -> FeatureStatistics:
    summary = summarize(_features(batches, extractor))
    return FeatureStatistics(*summary, extractor, batches.float_range, extractor.checksum())


def _features(batches: Batches, extractor: FeatureExtractor) -> Iterator[np.ndarray]:
    from tqdm import tqdm

    who, width = f"The extractor {extractor.name!r}", 0
    with tqdm(
        desc=extractor.name, total=batches.total, unit=" images", leave=False, disable=None, delay=1
    ) as bar:
        for batch in batches:
            output = extractor(batch)
            if tuple(getattr(output, "shape", ()))[:1] != (len(batch),):
                found = getattr(output, "shape", type(output).__name__)
                raise DataError(f"{who} must return an array with a row per sample, but gave {found}.")
            features = np.array(output).reshape(len(batch), -1)
            features = features if features.dtype == np.float64 else features.astype(np.float32)
            width = width or features.shape[1]
            if features.shape[1] != width or not 0 < width <= MAX_FEATURES:
                raise DataError(
                    f"{who} gave {features.shape[1]:,} features a sample. It must give the same number for "
                    f"every batch, and at most {MAX_FEATURES:,}: average its output over height and width."
                )
            if not np.isfinite(features).all():
                raise DataError(f"{who} gave NaN or infinity. Check the images and its weights.")
            bar.update(len(batch))
            yield features
