"""Grain's pipelines, whose repeats are the loader's epochs. Grain is not imported here."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

from jflaxit.dataset.collate import is_a
from jflaxit.errors import ConfigError


def grain_stages(dataset: Any) -> list[str]:
    """The class names of a Grain pipeline's stages. Empty for anything else."""

    if not is_a(dataset, "grain", "MapDataset", "IterDataset"):
        return []
    return [type(dataset).__name__, *(stage for parent in dataset.parents for stage in grain_stages(parent))]


def _moves_samples(dataset: Any) -> bool:
    """Whether each repeat has other samples in its positions."""
    return any(stage.startswith(("Shuffle", "WindowShuffle", "Mix")) for stage in grain_stages(dataset))


def _is_split_after_moving(dataset: Any) -> bool:
    if type(dataset).__name__.startswith("Slice"):
        (whole,) = dataset.parents
        if len(dataset) < len(whole) < sys.maxsize and _moves_samples(whole):
            return True
    return any(map(_is_split_after_moving, dataset.parents))


def grain_may_repeat(dataset: Any, is_subset: bool) -> bool:
    """Not if it is a part of a shuffled whole, since each repeat would put other samples in that part."""
    stages = " ".join(grain_stages(dataset))
    by_position = is_subset or ("Filter" in stages and "WithIndex" in stages)
    if not (_is_split_after_moving(dataset) or (by_position and _moves_samples(dataset))):
        return True
    if "RandomMap" in stages:
        raise ConfigError(
            "This Grain pipeline is split after shuffle() or mix(), so its random_map could draw anew only "
            "by mixing the splits. Leave out that shuffle(), or slice the sources first."
        )
    return False


class GrainEpochs:
    """A pipeline with each `MapDataset` in it at the epoch's repeat, whose shuffles and maps draw anew."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = self._present = dataset

    def set_epoch(self, epoch: int) -> None:
        self._present = _at_repeat(self._dataset, epoch) if epoch else self._dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._present[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._present)


def _at_repeat(dataset: Any, number: int) -> Any:
    if is_a(dataset, "grain", "MapDataset"):
        length = len(dataset)
        is_finite = 0 < length < sys.maxsize
        return dataset.repeat()[number * length : (number + 1) * length] if is_finite else dataset
    moved = copy.copy(dataset)
    moved._parents = tuple(_at_repeat(parent, number) for parent in dataset.parents)
    return moved
