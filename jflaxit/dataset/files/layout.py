"""Recognize how a folder of images is arranged into splits and classes."""

import os
import re
import unicodedata
import warnings
from collections.abc import Collection

from jflaxit.dataset.files.images import StrPath, is_image_name, visible_entries, walk_images
from jflaxit.errors import DataError

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"valid", "val", "validation", "dev", "eval"},
    "test": {"test", "testing"},
}


def image_folders(folder: StrPath) -> dict[str, str]:
    """The paths of the subfolders that have images in or below them, by name."""
    entries = [e for e in visible_entries(folder) if e.is_dir() and next(walk_images(e.path), None)]
    return {unicodedata.normalize("NFC", entry.name): entry.path for entry in entries}


def loose_images(folder: StrPath) -> list[str]:
    return [entry.name for entry in visible_entries(folder) if is_image_name(entry.name) and entry.is_file()]


def all_images(folder: StrPath) -> list[str]:
    paths = list(walk_images(folder))
    if not paths:
        raise DataError(f"There are no images in {os.path.abspath(folder)} or below it. Check the path.")
    return paths


def unwrapped(folder: StrPath, classes: Collection[str] = ()) -> str:
    """Step through folders that hold only one other, as an unpacked archive leaves them."""
    while len(inner := image_folders(folder)) == 1 and not loose_images(folder):
        (only,) = inner.values()
        if not image_folders(only) or inner.keys() <= set(classes):
            break
        folder = only
    return os.fspath(folder)


def by_split(names: Collection[str]) -> dict[str, list[str]]:
    """For each split, the names that speak of it."""
    return {
        split: [name for name in names if words & _words_in(name)] for split, words in _SPLIT_WORDS.items()
    }


def split_folders(root: StrPath, labeled: bool) -> dict[str, str]:
    """The folder of each split. Where there are none, `root` is the training split."""
    root = unwrapped(root)
    folders = image_folders(root)
    named = by_split(folders)
    others = sorted(set(folders).difference(*named.values()))
    held_out = named["valid"] + named["test"]
    if labeled:  # Beside "bus" and "car", a folder of photos called "train" is a class.
        nested = any(_holds_classes(folders[name]) for name in named["train"] + held_out)
        has_splits = nested or (named["train"] and held_out and not others)
    else:
        # "test tubes" may be a subject, but a folder called just "test" is not to be trained on.
        is_plain = any(len(_words_in(name) - {""}) == 1 for name in held_out)
        has_splits = is_plain or (named["train"] and held_out)
    if not has_splits:
        return {"train": root}
    if not named["train"] or not held_out or any(len(names) > 1 for names in named.values()):
        raise DataError(
            f"It is unclear which of the folders {sorted(folders)} in {root} are splits. Keep one each of "
            "train, valid and test there, "
            "with all images in them, or pass the folder of the training images."
        )
    if others:
        warnings.warn(f"{root}: the folders {others} are not splits, and are left out.", stacklevel=2)
    if loose := loose_images(root):
        warnings.warn(f"{root}: {len(loose)} image(s) lie beside the splits, and are left out.", stacklevel=2)
    return {split: folders[names[0]] for split, names in named.items() if names}


def _words_in(name: str) -> set[str]:
    """`seg_train`, `TrainImages` and `trainset` all hold "train"."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return {re.sub("(dataset|set|data|images)$", "", word) for word in words}


def _holds_classes(folder: str) -> bool:
    return len(image_folders(folder)) >= len(loose_images(folder))
