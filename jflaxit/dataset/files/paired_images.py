"""Pairs of an input image and its target, for pix2pix."""

import os
import unicodedata
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from jflaxit.dataset import copies
from jflaxit.dataset.files.image_store import CACHE_MB, ImageDataset, Pictures, Samples
from jflaxit.dataset.files.images import Size, StrPath, check_channels, read_image
from jflaxit.dataset.files.layout import all_images, by_split, image_folders, split_folders
from jflaxit.errors import ConfigError, DataError, MissingDataError


class PairedImages(ImageDataset):
    """Batches of `(inputs, targets)`, both float32 NHWC in [-1, 1] and resized to `size`.

    `input` and `target` name two folders whose files are matched by name. Or they are "left" and "right",
    in either order, for files that hold both side by side. Folders for train, valid and test may lie above
    or below the two. `channels` is one number or two. `options` are those of `DataLoadersFactory`.
    """

    root: StrPath

    def __init__(
        self,
        root: StrPath,
        input: str = "input",
        target: str = "target",
        size: Size = 64,
        *,
        channels: int | Sequence[int] = 3,
        cache_mb: float = CACHE_MB,
        batch_size: int = 64,
        valid_size: float = 0.2,
        **options: Any,
    ) -> None:
        counts = list(channels) if isinstance(channels, Sequence) else [channels, channels]
        if len(counts) != 2:
            raise ConfigError(
                f"channels must be one number, or one each for input and target, not {channels}."
            )
        if input == target:
            raise ConfigError(f"input and target are both {input!r}. Name two different folders.")
        self._set_format(size, counts[0], cache_mb)
        check_channels(counts[1])
        self.sides, self.target_channels = (input, target), counts[1]
        super().__init__(root, batch_size, valid_size=valid_size, **options)

    def build_datasets(self) -> None:
        if self._has_sides(self.root):
            self._refuse_splits_beside_the_sides()
            inputs, targets = (split_folders(os.path.join(self.root, side), False) for side in self.sides)
            if inputs.keys() != targets.keys():
                raise DataError(f"The inputs have the splits {list(inputs)}, the targets {list(targets)}.")
            self._set_samples({split: self._pairs(inputs[split], targets[split]) for split in inputs})
        else:
            folders = split_folders(self.root, labeled=False)
            self._set_samples({split: self._samples_in(folder) for split, folder in folders.items()})

    def _refuse_splits_beside_the_sides(self) -> None:
        folders = image_folders(self.root)
        for name in chain(*by_split(folders).values()):
            if self._has_sides(folders[name]):
                raise DataError(
                    f"{self.root} holds the folders {self.sides} both by themselves and in {name}. Put every "
                    "pair of them into a folder for its split: train, valid or test."
                )

    def _copies(self, pictures: list[Pictures]) -> np.ndarray | None:
        """A target that training has seen, with other noise on its input, is as much a copy."""
        inputs, targets = pictures
        groups = None if targets.half else copies.in_files(targets.paths)
        if groups is not None:
            commonest = groups == np.bincount(groups).argmax()
            if not np.ptp(read_image(targets.paths[commonest.argmax()], self.size), (0, 1)).any():
                groups[commonest] = np.flatnonzero(commonest)  # Empty masks give nothing away.
        return copies.in_either(copies.in_files(inputs.paths), groups)

    def _has_sides(self, folder: StrPath) -> bool:
        return all(os.path.isdir(os.path.join(folder, side)) for side in self.sides)

    def _samples_in(self, folder: str) -> Samples:
        if self._has_sides(folder):
            return self._pairs(*(os.path.join(folder, side) for side in self.sides))
        if set(self.sides) != {"left", "right"}:
            raise MissingDataError(
                f"{folder} must hold the folders {self.sides}, but has {list(image_folders(folder))}. Name "
                'yours in input= and target=, or pass "left" and "right" for pairs that stand side by side.'
            )
        paths, (input, target) = all_images(folder), self.sides
        return [Pictures(paths, self.channels, input), Pictures(paths, self.target_channels, target)], None

    def _pairs(self, input_folder: str, target_folder: str) -> Samples:
        inputs, targets = _by_stem(input_folder), _by_stem(target_folder)
        if lone := sorted(inputs.keys() ^ targets.keys()):
            raise DataError(
                f"{len(lone)} image(s) have no partner by name, such as {(inputs | targets)[lone[0]]}. "
                f"Add it or remove this one, so that {input_folder} and {target_folder} match."
            )
        partners = [targets[stem] for stem in inputs]
        return [
            Pictures(list(inputs.values()), self.channels),
            Pictures(partners, self.target_channels),
        ], None


def _by_stem(folder: str) -> dict[str, str]:
    """Images by their path below `folder` without the extension: a JPEG's partner is often a PNG."""
    found: dict[str, str] = {}
    for path in all_images(folder):
        stem = unicodedata.normalize("NFC", os.path.splitext(path[len(os.path.join(folder, "")) :])[0])
        if found.setdefault(stem, path) != path:
            raise DataError(f"{found[stem]} and {path} would have the same partner. Rename or remove one.")
    return found
