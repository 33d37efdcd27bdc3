"""Time the DataLoader beside jax-dataloader and torchvision, and at ten times the data.

    pip install ".[torchvision]" jax-dataloader
    python benchmarks/loading.py --data DIR

DIR holds Fashion-MNIST, which is downloaded if it is not there.
"""

import argparse
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from jflaxit.dataset import ArrayDataset, DataLoader, FashionMNIST

BATCH = 64


def epoch_seconds(loader: Iterable) -> float:
    start = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - start


def median_epochs(loaders: dict[str, Iterable], rounds: int) -> dict[str, float]:
    """Each loader's median epoch. They take turns, so that a change in the machine's speed hits all."""
    times = [[epoch_seconds(loader) for loader in loaders.values()] for _ in range(rounds)]
    return dict(zip(loaders, map(statistics.median, zip(*times, strict=True)), strict=True))


def report(title: str, samples: int, seconds: dict[str, float], baseline: str) -> None:
    print(f"\n{title}")
    for name, taken in seconds.items():
        print(f"  {name:<46}{samples / taken:>12,.0f} samples/s{seconds[baseline] / taken:>8.1f}x")


def arrays() -> None:
    import jax_dataloader

    for shape in ((32, 32, 1), (16,)):
        data = np.random.default_rng(0).random((60_000, *shape), np.float32), np.arange(60_000)
        theirs = jax_dataloader.DataLoader(jax_dataloader.ArrayDataset(*data), "jax", BATCH, shuffle=True)
        ours = DataLoader(ArrayDataset(*data), "jax", BATCH, shuffle=True)
        seconds = median_epochs({"jax-dataloader": theirs, "jflaxit": ours}, rounds=15)
        report(f"Shuffled arrays, samples of shape {shape}", 60_000, seconds, "jax-dataloader")


def fashion(root: str) -> None:
    import torch
    from torchvision import datasets, transforms

    data = FashionMNIST(root, BATCH)
    steps = [transforms.Resize(32), transforms.ToTensor(), transforms.Normalize([0.5], [0.5])]
    with tempfile.TemporaryDirectory() as folder:
        write_for_torchvision(data, Path(folder, "FashionMNIST", "raw"))
        dataset = datasets.FashionMNIST(folder, transform=transforms.Compose(steps))
    # PyTorch forks its workers, so these go first, before anything here has started JAX.
    seconds = {
        f"torchvision, {workers} workers": epoch_seconds(
            torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
        )
        for workers in range(min(os.cpu_count() or 1, 16) + 1)
    }
    fastest = min(seconds, key=seconds.__getitem__)
    seconds["FashionMNIST, first epoch (resizes the set)"] = epoch_seconds(data.loader_train)
    seconds |= median_epochs({"FashionMNIST, later epochs": data.loader_train}, rounds=5)
    for workers in (0, 2):
        loader = DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=workers)
        loader.seek(0, len(loader) - 2 * workers - 1)
        epoch_seconds(loader)  # Starts the workers, which last from epoch to epoch.
        seconds[f"torchvision's dataset in DataLoader, {workers} workers"] = epoch_seconds(loader)
    report("Fashion-MNIST with resize and normalize", len(dataset), seconds, fastest)


def write_for_torchvision(data: FashionMNIST, folder: Path) -> None:
    """torchvision reads only unpacked files in its own layout."""
    folder.mkdir(parents=True)
    for part, split in (("train", data.dataset_train), ("t10k", data.dataset_valid)):
        for name, array in (("images-idx3", split.images[..., 0]), ("labels-idx1", split.labels)):
            header = np.array([0x800 + array.ndim, *array.shape], ">u4")
            (folder / f"{part}-{name}-ubyte").write_bytes(header.tobytes() + array.astype(np.uint8).tobytes())


def stream(count: int) -> Callable[[], Iterator]:
    return lambda: ((np.zeros(256, np.float32), index) for index in range(count))


def growth() -> None:
    kinds = {
        "arrays": lambda count: (np.ones((count, 256), np.float32), np.arange(count)),
        "list of samples": lambda count: list(stream(count)()),
        "stream": stream,
    }
    print("\nFrom 30,000 samples to 300,000, shuffled")
    for name, make in kinds.items():
        loaders = {
            count: DataLoader(make(count), batch_size=BATCH, shuffle=True) for count in (30_000, 300_000)
        }
        small, large = median_epochs(loaders, rounds=3).values()
        print(f"  {name:<18}time {large / small:.1f}x ({300_000 / large:,.0f} samples/s)")
    peaks = []
    for loader in loaders.values():
        tracemalloc.start()
        epoch_seconds(loader)
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    print("  stream            peak memory {:.2f} MB, then {:.2f} MB".format(*peaks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="datasets/fashion_data")
    fashion(parser.parse_args().data)
    arrays()
    growth()
