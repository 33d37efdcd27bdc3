"""Find, fetch and read the Python version of CIFAR-10, without running anything that its pickles name."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from jflaxit.dataset.download import damaged, download, require_checksum
from jflaxit.dataset.pixels import Labelled

URL = "https://www.cs.toronto.edu/~kriz/"
ARCHIVE, ARCHIVE_MD5 = "cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"
_BATCH_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
}
_IMAGES_IN_A_BATCH = 10_000


def read_splits(root: Path) -> tuple[Labelled, Labelled]:
    """Read the training and test splits from torchvision's layout, a plain folder or the archive."""
    batches = {name: _parse(content, name, where) for name, where, content in _batch_files(root)}
    if missing := [name for name in _BATCH_MD5 if name not in batches]:
        raise damaged(root / ARCHIVE, f"it lacks {', '.join(missing)}")
    *train, test = (batches[name] for name in _BATCH_MD5)
    images, labels = zip(*train, strict=True)
    return (np.concatenate(images), np.concatenate(labels)), test


def _batch_files(root: Path) -> Iterator[tuple[str, object, bytes]]:
    for folder in (root / "cifar-10-batches-py", root):
        if all((folder / name).is_file() for name in _BATCH_MD5):
            yield from ((name, folder / name, (folder / name).read_bytes()) for name in _BATCH_MD5)
            return
    path = root / ARCHIVE
    if not path.is_file():
        download(URL, {ARCHIVE: ARCHIVE_MD5}, root)
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in _BATCH_MD5 and (file := archive.extractfile(member)):
                    yield name, path, file.read()
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise damaged(path, f"it is cut short or damaged ({error})") from error


class _Pickled:
    """Stands in for a NumPy class or function, and only records what it was given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def array(self) -> np.ndarray:
        # Protocol 5 passes an array's bytes to a function. The earlier ones set them as its state.
        if self.state:
            _, shape, dtype, fortran, data = self.state
        else:
            data, dtype, shape, order = self.arguments[:4]
            fortran = order == "F"
        return np.frombuffer(data, dtype.arguments[0]).reshape(shape, order="F" if fortran else "C")


class _BatchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 writes bytes.
            return lambda text, _: text.encode("latin1")
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _Pickled
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _parse(content: bytes, name: str, where: object) -> Labelled:
    try:
        loaded = _BatchUnpickler(io.BytesIO(content), encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
        labels = batch["labels"]
        labels = labels.array() if isinstance(labels, _Pickled) else np.array(labels, np.int32)
        images = (
            batch["data"].array().astype(np.uint8, casting="safe", copy=False).reshape(len(labels), 3, 32, 32)
        )
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise damaged(where, f"{name} is not a CIFAR-10 batch ({error})") from error
    # A batch of another size is a part that someone cut out on purpose.
    if len(labels) == _IMAGES_IN_A_BATCH:
        require_checksum(content, _BATCH_MD5[name], where, f"CIFAR-10's {name}")
    return np.stack([images[:, channel] for channel in range(3)], axis=-1), labels
