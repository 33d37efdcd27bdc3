"""LSUN's scenes, read from its LMDB databases as they are needed."""

import io
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jflaxit.checks import checked_count
from jflaxit.dataset.factory import DataLoadersFactory
from jflaxit.dataset.pixels import TransformedImages, to_signed_unit
from jflaxit.errors import DataError, MissingDataError, import_extra

# LMDB allows a process to open a database only once.
_open_databases: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()


class Lsun(DataLoadersFactory):
    """The `<class>_train_lmdb` and `<class>_val_lmdb` folders in `root`, cropped to their centre square.

    `classes` picks categories, such as `["bedroom"]`. By default it is all that are there, in sorted order.
    """

    def __init__(
        self,
        root: str | os.PathLike,
        batch_size: int = 32,
        num_workers: int = -1,
        shuffle: bool = True,
        *,
        classes: str | Sequence[str] | None = None,
        size: int = 32,
        **options: Any,
    ) -> None:
        self._resize, self._folder = checked_count("size", size, 1), Path(root).expanduser()
        found = sorted(path.name.removesuffix("_train_lmdb") for path in self._folder.glob("*_train_lmdb"))
        self.class_names = [classes] if isinstance(classes, str) else list(classes or found or ["bedroom"])
        super().__init__(root, batch_size, num_workers, shuffle, **options)

    def _default_transforms(self) -> list:
        resize, *rest = super()._default_transforms()
        return [resize, import_extra("torchvision.transforms", "torchvision").CenterCrop(self._resize), *rest]

    def build_datasets(self) -> None:
        self.dataset_train = self._dataset("train", "train")
        if any(path.is_dir() for path in self._databases("val")):
            split = "dataset_test" if self.valid_size else "dataset_valid"
            setattr(self, split, self._dataset("val", "valid"))

    def _databases(self, part: str) -> list[Path]:
        return [self._folder / f"{name}_{part}_lmdb" for name in self.class_names or ()]

    def _dataset(self, part: str, phase: str) -> Any:
        if missing := [path.name for path in self._databases(part) if not (path / "data.mdb").is_file()]:
            raise MissingDataError(
                f"{self._folder.absolute()} lacks {', '.join(missing)}. LSUN is too large to fetch unasked: "
                "get the zip files as https://github.com/fyu/lsun describes, and unpack them there."
            )
        images = LmdbImages(self._databases(part))
        transforms = self._own_transforms(phase)
        if transforms is None:
            return Scenes(images, self._resize)
        return TransformedImages(images, images.labels, transforms)


class LmdbImages:
    """The images of several databases in turn, as PIL images. Only their keys are held in memory."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = [path.resolve() for path in paths]
        self._open()
        self._keys: list[bytes] = []
        counts = []
        for database in self._databases:
            with database.begin() as transaction:
                self._keys += transaction.cursor().iternext(values=False)
            counts.append(database.stat()["entries"])
        self.labels = np.repeat(np.arange(len(paths), dtype=np.int32), counts)

    def _open(self) -> None:
        lmdb = import_extra("lmdb", "lsun")
        self._databases = []
        for path in self._paths:
            try:
                database = _open_databases.get(path) or lmdb.open(
                    str(path), readonly=True, lock=False, readahead=False
                )
            except lmdb.Error as error:
                raise DataError(f"Cannot open {path} ({error}). Unpack it again.") from error
            self._databases.append(_open_databases.setdefault(path, database))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_databases": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Image.Image:
        label, key = self.labels[index], self._keys[index]
        with self._databases[label].begin() as transaction:
            content = transaction.get(key)
        try:
            return Image.open(io.BytesIO(content)).convert("RGB")
        except OSError as error:
            raise DataError(f"Image {key!r} of {self._paths[label]} is damaged. Unpack it again.") from error


class Scenes:
    """Gives `(float32 NHWC in [-1, 1], int32 labels)`, as torchvision's Resize and CenterCrop would."""

    def __init__(self, images: LmdbImages, size: int) -> None:
        self.images, self.labels, self.size = images, images.labels, size

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int32]:
        return to_signed_unit(self._square(index)), self.labels[index]

    def take_batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return to_signed_unit(np.stack([self._square(index) for index in indices])), self.labels[indices]

    def _square(self, index: int) -> np.ndarray:
        image, size = self.images[index], self.size
        width, height = (int(size * side / min(image.size)) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return resized[top : top + size, left : left + size]
