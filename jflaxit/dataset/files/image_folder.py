"""Images in class folders."""

import os
import warnings
from typing import Any

import numpy as np

from jflaxit.dataset.files.image_store import CACHE_MB, ImageDataset, Pictures, Samples
from jflaxit.dataset.files.images import Size, StrPath, visible_entries, walk_files
from jflaxit.dataset.files.labels import sorted_classes, two_spellings, unknown_class
from jflaxit.dataset.files.layout import all_images, image_folders, loose_images, split_folders, unwrapped
from jflaxit.errors import DataError

# Pictures that are not read: from scanners, cameras and phones, and downloads without a suffix.
_OTHER_PICTURES = (
    ".dcm",
    ".nii",
    ".cr2",
    ".cr3",
    ".nef",
    ".arw",
    ".dng",
    ".heic",
    ".heif",
    ".svg",
    ".psd",
    ".exr",
)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


class ImageFolder(ImageDataset):
    """Batches of `(images, class ids)` from `root/<class>/` or `root/<train|valid|test>/<class>/`.

    Images are float32 NHWC in [-1, 1], resized to `size`. With `labeled=False` batches are `(images,)`
    and no class folders are needed. `valid_size` applies where there is no validation folder.
    `options` are those of `DataLoadersFactory`.
    """

    root: StrPath

    def __init__(
        self,
        root: StrPath,
        size: Size = 64,
        *,
        channels: int = 3,
        labeled: bool = True,
        cache_mb: float = CACHE_MB,
        batch_size: int = 64,
        valid_size: float = 0.2,
        **options: Any,
    ) -> None:
        self._set_format(size, channels, cache_mb)
        self.labeled = labeled
        super().__init__(root, batch_size, valid_size=valid_size, **options)

    def build_datasets(self) -> None:
        folders = split_folders(self.root, self.labeled)
        if not self.labeled:
            self._set_samples(
                {s: ([Pictures(all_images(f), self.channels)], None) for s, f in folders.items()}
            )
            return
        if "test" in folders and not image_folders(folders["test"]):  # As competitions give it.
            warnings.warn(f"{folders.pop('test')} has no class folders, and is left out.", stacklevel=2)
        training = unwrapped(folders.pop("train"))
        classes = {"train": _class_folders(training)}
        names = self.class_names = sorted_classes(classes["train"])
        _check_classes(training, names)
        classes |= {split: _class_folders(unwrapped(folder, names)) for split, folder in folders.items()}
        self._set_samples({split: self._samples_of(found, names) for split, found in classes.items()})

    def _samples_of(self, folders: dict[str, str], classes: list[str]) -> Samples:
        ids = {name: i for i, name in enumerate(classes)}
        paths: list[str] = []
        labels: list[int] = []
        for name, folder in folders.items():
            if name not in ids:
                raise DataError(f"{folder}: {unknown_class(name, classes)}")
            paths += all_images(folder)
            labels += [ids[name]] * (len(paths) - len(labels))
        return [Pictures(paths, self.channels)], np.array(labels, np.int32)


def _class_folders(folder: str) -> dict[str, str]:
    classes, loose = image_folders(folder), loose_images(folder)
    if not classes:
        all_images(folder)
        raise DataError(
            f"The images in {folder} are not in class folders. Move them into a folder for each class, "
            "list their labels in a table for ImageTable, or pass labeled=False."
        )
    for name, path in classes.items():
        if len(repeated := sorted(image_folders(path).keys() & classes.keys() - {name})) > 1:
            raise DataError(
                f"{path} holds the folders {repeated[:3]}, which are classes beside it too, so it is no "
                "class itself. Move it away, or pass that folder."
            )
    for entry in visible_entries(folder):
        if entry.is_dir() and entry.path not in classes.values():
            _check_imageless(entry.path)
    if loose:
        problem = f"{len(loose)} image(s) beside the class folders, such as {loose[0]}, are left out."
        warnings.warn(f"{folder}: {problem}", stacklevel=2)
    return classes


def _is_other_picture(path: str) -> bool:
    if suffix := os.path.splitext(path)[1].lower():
        return suffix in _OTHER_PICTURES
    with open(path, "rb") as file:
        return file.read(4).startswith(_SIGNATURES)


def _check_imageless(folder: str) -> None:
    """A class whose files are all of another format must not just vanish."""
    files = list(walk_files(folder))
    if unread := list(filter(_is_other_picture, files[:100])):
        raise DataError(
            f"{folder} holds no image of a known type, but files such as {os.path.basename(unread[0])}. "
            "If it is a class, save them as JPEG or PNG. If not, move it away."
        )
    if files:
        warnings.warn(f"{folder} holds no images, and is left out.", stacklevel=2)


def _check_classes(folder: str, names: list[str]) -> None:
    if len(names) < 2:
        raise DataError(
            f"{folder} holds only the class {names[0]!r}, and two are the least. Add a folder for each "
            "other class, or pass labeled=False."
        )
    if pair := two_spellings(names):
        raise DataError(
            f"{folder} holds both {pair[0]!r} and {pair[1]!r}. Merge the folders if they are one class, or "
            "rename one of them."
        )
