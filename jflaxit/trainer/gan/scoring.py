"""FID of a GAN's generator while it trains."""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jflaxit.dataset import DataLoader
from jflaxit.dataset.augment import Compose
from jflaxit.dataset.sources import Indexed
from jflaxit.trainer.previews import images_in, range_of

if TYPE_CHECKING:
    from jflaxit.assessment import FeatureExtractor


class FidScoring:
    def __init__(self) -> None:
        self._given: Any = None
        self._extractor: Any = None
        self._real: Any = None
        self._real_made_for: Any = None
        self._scaled_loader: Any = None
        self._scale: tuple[float, float] | None = None

    def extractor_for(self, given: Any) -> FeatureExtractor:
        """Kept between scores, so that a network in it is compiled once."""
        from jflaxit.assessment.scores import as_extractor

        if self._extractor is None or given != self._given:
            self._extractor, self._given = as_extractor(given), given
        return self._extractor

    def score(self, trainer: Any) -> dict[str, float]:
        """Compare the fakes for the validation split (or else the training split) with its real images."""
        from jflaxit.assessment import FID_score, InceptionExtractor, feature_statistics

        data, limit = trainer.datasets, trainer.fid_samples
        loader = data.loader_train if data.loader_valid is None else data.loader_valid
        extractor = self.extractor_for(trainer.fid_extractor)

        def batches(attribute: str) -> Iterator[Any]:
            for batch in _in_a_fixed_random_order(loader):
                trainer._engine.step(trainer._forward, batch)
                images = images_in(value := getattr(trainer, attribute))
                yield value if images is None else images

        # Inception is slow and never changes. Another extractor may be a network that is being trained.
        wanted = (loader, extractor, limit)
        if wanted != self._real_made_for or not isinstance(extractor, InceptionExtractor):
            if loader is not self._scaled_loader:
                with trainer._evaluating():
                    self._scaled_loader, self._scale = loader, _range_in(batches("ground_truth"), limit)
            with trainer._evaluating():
                self._real = feature_statistics(
                    batches("ground_truth"), extractor, value_range=self._scale, max_samples=limit
                )
            self._real_made_for = wanted
        # Each evaluation starts with the same keys, so every score is of the same noise.
        with trainer._evaluating():
            score = FID_score(batches("fake"), self._real, max_samples=limit)
        return {score.name: float(score)}


def _range_in(batches: Iterator[Any], limit: int) -> tuple[float, float] | None:
    """That of the first `limit` images. A few bright ones alone would pass for [0, 1]."""
    extremes, count = [], 0
    for batch in batches:
        if (images := images_in(batch)) is None:
            return None
        extremes += [np.min(images), np.max(images)]
        if (count := count + len(images)) >= limit:
            break
    return range_of(np.array(extremes))


def _in_a_fixed_random_order(loader: DataLoader) -> DataLoader:
    """The first samples of a sorted split would be of one class. A copy leaves the loader as it is."""
    own = copy.copy(loader)
    own.shuffle = loader.shuffle or isinstance(loader.source, Indexed)
    if isinstance(loader.batch_transform, Compose):  # Training's, which is random.
        own.batch_transform = loader.batch_transform.evaluate
    own.seek(0)
    return own
