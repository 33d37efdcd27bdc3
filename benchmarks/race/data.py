"""The arrays that all runners train on. `python -m benchmarks.race.data FASHION FOLDER` writes them."""

import sys
from collections.abc import Sequence
from math import prod
from pathlib import Path

import numpy as np

from benchmarks.race.workloads import CLASSES, SHAPES, TOKENS, Workload

#: Inputs and class ids.
Split = tuple[np.ndarray, np.ndarray]


def prepare(fashion: Path, folder: Path) -> None:
    from jflaxit.dataset import FashionMNIST

    sets, rng = FashionMNIST(fashion, batch_size=60_000, shuffle=False), np.random.default_rng(0)
    frequencies = 1 / np.arange(1, TOKENS + 1)  # Zipf's law, as words follow it.
    for split, loader in (("train", sets.loader_train), ("valid", sets.loader_valid)):
        images, labels = next(iter(loader))  # type: ignore[arg-type]
        text = rng.choice(TOKENS, (len(labels), *SHAPES["text"]), p=frequencies / frequencies.sum())
        text[:, 0] = TOKENS - CLASSES + labels  # A rare word gives the class away: there is a thing to learn.
        np.save(folder / f"{split}-images.npy", np.asarray(images, np.float32))
        np.save(folder / f"{split}-text.npy", text.astype(np.int32))
        np.save(folder / f"{split}-labels.npy", np.asarray(labels, np.int32))


def load(folder: Path, workload: Workload) -> tuple[Split, Split]:
    """Whole batches of both splits, in memory. A split that is too short is repeated."""

    def read(name: str, steps: int) -> np.ndarray:
        path, count = folder / f"{name}.npy", steps * workload.batch
        # Read rather than copied from the map, whose pages would count towards the peak memory.
        stored = np.load(path, mmap_mode="r")
        rows = np.fromfile(path, stored.dtype, count * stored[0].size, offset=stored.offset)
        shape = (count, *stored.shape[1:])
        return rows.reshape(shape) if count <= len(stored) else np.resize(rows, shape)

    def split(name: str, steps: int) -> Split:
        return read(f"{name}-{workload.data}", steps), read(f"{name}-labels", steps)

    return split("train", workload.steps), split("valid", workload.valid_steps)


def initial_weights(shape: Sequence[int], dtype: object = None) -> np.ndarray:
    """A kernel or table for the JAX runners, whose own initializers compile for seconds on a CPU."""
    bound = prod(shape[:-1]) ** -0.5
    return np.random.default_rng(list(shape)).uniform(-bound, bound, shape).astype(np.float32)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), Path(sys.argv[2]))
