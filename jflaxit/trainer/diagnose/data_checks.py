"""Reads as much of the data as a moment allows, for faults that a few training steps would not meet."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jflaxit.dataset import DataLoader
from jflaxit.dataset.collate import inputs_among
from jflaxit.dataset.sources import OneShot
from jflaxit.engine import Batch
from jflaxit.errors import DataError
from jflaxit.trainer.diagnose.sandbox import first_batches

_SECONDS = 2.0
# A generator's samples have to be held until training takes them.
_ONE_SHOT_BATCHES, _ALL_BATCHES = 16, 1 << 30
# A full batch and a short last one.
_USUAL_SHAPES = 2


class Scan:
    """What the first batches of a split hold, before augmentation."""

    def __init__(self, trainer: Any, loader: DataLoader) -> None:
        self.samples = 0
        self.hashes: list[int] = []
        self.shapes: dict[str, None] = {}
        self.labels: set[int] = set()
        self.bad_label: str | None = None
        deadline = time.monotonic() + _SECONDS
        transform, loader.batch_transform = loader.batch_transform, None
        batches = first_batches(
            loader, _ONE_SHOT_BATCHES if isinstance(loader.source, OneShot) else _ALL_BATCHES
        )
        try:
            for batch in batches:
                self._take(trainer, batch)
                if time.monotonic() > deadline:
                    break
        finally:
            batches.close()  # type: ignore[attr-defined]
            loader.batch_transform = transform

    def _take(self, trainer: Any, batch: Any) -> None:
        parts = Batch(batch)
        self.samples += parts.samples
        self.shapes[str([array.shape for array in parts.arrays])] = None
        # Labels and ids are left out where possible, so that a sample is also found under other ones.
        inputs = Batch(inputs_among(batch)).arrays or parts.arrays
        rows = [np.asarray(a).reshape(len(a), -1) for a in inputs if a.ndim and len(a) == parts.samples]
        rows = [array for array in rows if array.shape[1] > 1] or rows
        self.hashes += [hash(b"".join(row.tobytes() for row in sample)) for sample in zip(*rows, strict=True)]
        if hasattr(trainer, "num_class") and self.bad_label is None:
            try:
                trainer.get_data_from_batch(batch, trainer.device)
                self.labels.update(np.asarray(trainer.labels).tolist())
            except DataError as error:
                self.bad_label = getattr(error, "problem", str(error))


def check_data(trainer: Any, train: DataLoader, valid: DataLoader | None) -> Iterator[tuple[str, str]]:
    """(kind, message) for each fault."""
    with trainer._evaluating():
        scans = {
            name: Scan(trainer, each) for name, each in [("training", train), ("validation", valid)] if each
        }
    for name, scan in scans.items():
        if scan.bad_label:
            yield "labels", f"In the {name} data, {scan.bad_label}"
        elif len(scan.labels) == 1 and scan.samples >= 16 and name == "training":
            yield (
                "labels",
                (
                    f"All {scan.samples:,} training samples read have the label {min(scan.labels)}. Check "
                    "the label column, and shuffle the data."
                ),
            )
        if len(scan.shapes) > _USUAL_SHAPES:
            yield (
                "recompilation",
                (
                    f"The {name} batches have {len(scan.shapes)} different shapes, "
                    f"such as {' and '.join(list(scan.shapes)[:2])}, and each is compiled for. "
                    "Pad them to a few sizes."
                ),
            )
    if valid:
        trained = set(scans["training"].hashes)
        if shared := sum(sample in trained for sample in scans["validation"].hashes):
            yield (
                "overlap",
                (
                    f"{shared:,} of the {scans['validation'].samples:,} validation samples read are among "
                    f"the {scans['training'].samples:,} training samples read, which flatters validation. "
                    "Remove them."
                ),
            )
