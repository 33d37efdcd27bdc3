"""Find, fetch and read the IDX files of MNIST and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jflaxit.dataset.download import damaged, download, require_checksum
from jflaxit.dataset.pixels import Labelled

_FILES = {
    "train-images-idx3-ubyte": (60_000, 28, 28),
    "train-labels-idx1-ubyte": (60_000,),
    "t10k-images-idx3-ubyte": (10_000, 28, 28),
    "t10k-labels-idx1-ubyte": (10_000,),
}
_UNSIGNED_BYTES = b"\0\0\x08"


@dataclass(frozen=True)
class Release:
    """The MD5 sums are in the order of `_FILES`: of the downloads, and of what they unpack to."""

    name: str
    url: str
    download_md5: tuple[str, ...]
    content_md5: tuple[str, ...]


MNIST = Release(
    "MNIST",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    (
        "6bbc9ace898e44ae57da46a324031adb",
        "a25bea736e30d166cdddb491f175f624",
        "2646ac647ad5339dbf082846283269ea",
        "27ae3e4e09519cfbb04c329615203637",
    ),
)
FASHION_MNIST = Release(
    "FashionMNIST",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
    (
        "f4a8712d7a061bf5bd6d2ca38dc4d50a",
        "9018921c3c673c538a1fc5bad174d6f9",
        "8181f5470baa50b63fa0f6fddb340f0a",
        "15d484375f8d13e6eb1aabb0c3f46965",
    ),
)


def read_splits(root: Path, release: Release) -> tuple[Labelled, Labelled]:
    """Read both splits from torchvision's layout or a plain folder, fetching what is missing."""
    folders = (root / release.name / "raw", root / "raw", root)
    folder = max(folders, key=lambda folder: sum(_find(folder, name) is not None for name in _FILES))
    sums = zip(_FILES, release.download_md5, strict=True)
    if missing := {f"{name}.gz": md5 for name, md5 in sums if _find(folder, name) is None}:
        download(release.url, missing, folder)
    arrays = [
        _read(folder, name, md5, release) for name, md5 in zip(_FILES, release.content_md5, strict=True)
    ]
    splits = (arrays[0][..., None], arrays[1]), (arrays[2][..., None], arrays[3])
    for images, labels in splits:
        if len(images) != len(labels):
            raise damaged(folder, f"a file of {len(images)} images has one of {len(labels)} labels beside it")
    return splits


def _find(folder: Path, name: str) -> Path | None:
    paths = (folder / name, folder / f"{name}.gz", folder / name.replace("-idx", ".idx"))
    return next((path for path in paths if path.is_file()), None)


def _read(folder: Path, name: str, md5: str, release: Release) -> np.ndarray:
    path = _find(folder, name) or folder / name
    content, rank = path.read_bytes(), len(_FILES[name])
    try:
        if content.startswith(b"\x1f\x8b"):  # Browsers unpack a download and keep its name.
            content = gzip.decompress(content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise damaged(path, f"it is cut short or damaged ({error})") from error
    header = 4 + 4 * rank
    if content[:4] != _UNSIGNED_BYTES + bytes([rank]) or len(content) != header + math.prod(shape):
        raise damaged(path, "it is not a complete IDX file")
    # A file of another size is a part that someone cut out on purpose, like the sample in the package.
    if shape == _FILES[name]:
        require_checksum(content, md5, path, release.name)
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
