"""FID of a GAN's generator while it trains."""

from collections.abc import Iterator
from typing import Any

from jflaxit.trainer.previews import images_in, preview_batch, range_of


class FidScoring:
    def __init__(self) -> None:
        self._real: Any = None
        self._made_for: list[Any] = []

    def score(self, trainer: Any) -> dict[str, float]:
        """Compare the fakes for the validation split (or else the training split) with its real images."""
        from jflaxit.assessment import FID_score, feature_statistics

        data, limit = trainer.datasets, trainer.fid_samples
        loader = data.loader_train if data.loader_valid is None else data.loader_valid

        def batches(attribute: str) -> Iterator[Any]:
            loader.seek(0)
            for batch in loader:
                trainer._engine.step(trainer._forward, batch)
                images = images_in(value := getattr(trainer, attribute))
                yield value if images is None else images

        # The real images' features are computed once. Noise for them must not use up the fakes' keys.
        if (wanted := [id(loader), id(trainer.fid_extractor), limit]) != self._made_for:
            with trainer._evaluating():
                trainer._engine.step(trainer._forward, preview_batch(data))
                real = images_in(trainer.ground_truth)
                scale = None if real is None else range_of(real)
                self._real = feature_statistics(
                    batches("ground_truth"), trainer.fid_extractor, value_range=scale, max_samples=limit
                )
            self._made_for = wanted
        score = FID_score(batches("fake"), self._real, max_samples=limit)
        return {score.name: float(score)}
