"""Read the IDX files of MNIST and Fashion-MNIST."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np

FASHION_MNIST = "FashionMNIST"


def read_splits(root: Path, release: str) -> Any:
    def read(name: str, offset: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((root / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)

    return tuple(
        (read(f"{part}-images-idx3", 16).reshape(-1, 28, 28, 1), read(f"{part}-labels-idx1", 8))
        for part in ("train", "t10k")
    )
