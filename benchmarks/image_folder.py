"""Time ImageFolder against torchvision's loader, and see how the file readers grow with the data.

python benchmarks/image_folder.py speed [--data CLASS_FOLDERS] [--size 128]
python benchmarks/image_folder.py growth
"""

import argparse
import io
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

EPOCHS, BATCH_SIZE = 5, 64


def write_photos(root: Path, count: int) -> Path:
    """JPEGs of ImageNet's usual 500x375, with detail at several scales."""
    random = np.random.default_rng(0)
    files = []
    for _ in range(16):
        layers = [Image.fromarray(random.integers(256, size=(n, n, 3), dtype=np.uint8)) for n in (4, 24, 200)]
        pixels = np.mean([layer.resize((500, 375)) for layer in layers], axis=0).astype(np.uint8)
        files.append(io.BytesIO())
        Image.fromarray(pixels).save(files[-1], "JPEG", quality=90)
    for i in range(count):
        (root / str(i % 4)).mkdir(parents=True, exist_ok=True)
        (root / str(i % 4) / f"{i}.jpg").write_bytes(files[i % len(files)].getvalue())
    return root


def time_jflaxit(root: Path, size: int, epochs: int, **options: float) -> float:
    import jax

    from jflaxit.dataset import ImageFolder
    from jflaxit.dataset.augment import ColorJitter, RandomFlip, RandomRotation

    jax.devices()
    start = time.perf_counter()  # Listing the files and compiling the augmentations count.
    augment = [RandomFlip(), RandomRotation(15), ColorJitter(0.2, 0.2, 0.2)]
    data = ImageFolder(root, size, batch_size=BATCH_SIZE, valid_size=0, augment=augment, **options)
    for _ in range(epochs):
        for batch in data.loader_train:
            jax.block_until_ready(batch)
    return time.perf_counter() - start


def time_torchvision(root: Path, size: int, workers: int) -> float:
    from torch.utils.data import DataLoader
    from torchvision import datasets, transforms

    start = time.perf_counter()
    steps = [
        transforms.Resize((size, size)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(15, transforms.InterpolationMode.BILINEAR),
        transforms.ColorJitter(0.2, 0.2, 0.2),
        transforms.ToTensor(),
        transforms.Normalize([0.5], [0.5]),
    ]
    loader = DataLoader(
        datasets.ImageFolder(root, transforms.Compose(steps)),
        BATCH_SIZE,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,
    )
    for _ in range(EPOCHS):
        for _ in loader:
            pass
    return time.perf_counter() - start


def time_table(path: Path, kind: str) -> float:
    from jflaxit.dataset import NumericTable, TextTable

    start = time.perf_counter()
    TextTable(path) if kind == "TextTable" else NumericTable(path, ignore=["text"])
    return time.perf_counter() - start


def write_table(path: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        print("text,label,city," + ",".join(f"x{i}" for i in range(8)), file=file)
        for i in range(count):
            text = " ".join(f"w{word}" for word in random.zipf(1.3, 15))
            print(text, f"class {i % 5}", f"city {i % 9}", *random.random(8).round(5), sep=",", file=file)
    return path


def with_peak_memory(function, args, options) -> tuple[float, float]:
    return function(*args, **options), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(function, *args, **options) -> tuple[float, float]:
    """Seconds and peak MiB (on Linux) in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_peak_memory, function, args, options).result()


def speed(root: Path, size: int) -> None:
    cores = os.cpu_count() or 1
    theirs = {n: measure(time_torchvision, root, size, n)[0] for n in (0, cores, 2 * cores)}
    for workers, seconds in theirs.items():
        print(f"torchvision, {workers} workers: {seconds:.2f} s")
    for name, options in (("cached", {}), ("streamed", {"cache_mb": 0})):
        seconds, _ = measure(time_jflaxit, root, size, EPOCHS, **options)
        print(f"jflaxit, {name}: {seconds:.2f} s, {min(theirs.values()) / seconds:.1f}x torchvision's best")


def growth(scratch: Path, size: int) -> None:
    for count in (1280, 12_800):
        seconds, peak = measure(time_jflaxit, write_photos(scratch / str(count), count), size, 1, cache_mb=0)
        print(f"ImageFolder, streamed, {count} images: {seconds:.2f} s, {peak:.0f} MiB")
    for count in (20_000, 200_000):
        table = write_table(scratch / f"{count}.csv", count)
        for kind in ("TextTable", "NumericTable"):
            seconds, peak = measure(time_table, table, kind)
            print(f"{kind}, {count} rows: {seconds:.2f} s, {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "growth"])
    parser.add_argument("--data", type=Path, help="class folders to time, instead of generated photos")
    parser.add_argument("--images", type=int, default=1536, help="how many photos to generate")
    parser.add_argument("--size", type=int, default=128)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.what == "speed":
            speed(args.data or write_photos(Path(scratch), args.images), args.size)
        else:
            growth(Path(scratch), args.size)


if __name__ == "__main__":
    main()
