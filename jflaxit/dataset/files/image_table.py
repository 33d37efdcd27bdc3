"""Images whose paths and labels stand in a table."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jflaxit.dataset.files.base import TableDataset
from jflaxit.dataset.files.image_store import CACHE_MB, ImageDataset, Pictures, Samples
from jflaxit.dataset.files.images import Size, StrPath, walk_images
from jflaxit.dataset.files.labels import class_ids, find_classes
from jflaxit.dataset.files.table import Column, Table
from jflaxit.errors import MissingDataError


class ImageTable(ImageDataset, TableDataset):
    """Batches of `(images, class ids)` from a file or DataFrame that names the images below `root`.

    Images are float32 NHWC in [-1, 1], resized to `size`. `root` defaults to the table's folder.
    `options` are those of `DataLoadersFactory`.
    """

    root: StrPath

    def __init__(
        self,
        table: Any,
        root: StrPath | None = None,
        path: Column = "path",
        label: Column = "label",
        size: Size = 64,
        *,
        channels: int = 3,
        cache_mb: float = CACHE_MB,
        class_names: Sequence[object] | None = None,
        valid: Any = None,
        test: Any = None,
        batch_size: int = 64,
        valid_size: float = 0.2,
        **options: Any,
    ) -> None:
        self._set_format(size, channels, cache_mb)
        self.path, self.label, self._given_classes = path, label, class_names
        self._has_own_root = root is not None
        root = (_folder_of(table) or ".") if root is None else root
        super().__init__(table, valid, test, root, batch_size, valid_size=valid_size, **options)

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {**super().preprocessing, "column": self.path}

    def build_datasets(self) -> None:
        tables = self._read_tables([self.path, self.label])
        names = self.class_names = find_classes(tables["train"], self.label, self._given_classes)
        seen: dict[str, tuple[int, Table, int]] = {}
        self._set_samples(
            {
                split: self._samples_of(table, self._sources[split], names, seen)
                for split, table in tables.items()
            }
        )

    def paths_in(self, table: Table, source: Any) -> list[str]:
        """Without a `root`, images lie beside their own table or, if none does, beside the training table."""
        finder, folder = ImageFinder(self.root), _folder_of(source)
        if folder and folder != self.root and not self._has_own_root:
            beside = ImageFinder(folder)
            finder = beside if any(map(beside.matches, table.text(self.path))) else finder
        return finder.paths(table, self.path)

    def _samples_of(
        self, table: Table, source: Any, classes: list[str], seen: dict[str, tuple[int, Table, int]]
    ) -> Samples:
        """One sample for each image: a repeated row could otherwise land in training and in validation."""
        labels = class_ids(table, self.label, classes)
        first_rows: dict[str, int] = {}
        for row, path in enumerate(self.paths_in(table, source)):
            first_rows.setdefault(path, row)
            label, other, first = seen.setdefault(path, (labels[row], table, row))
            if label != labels[row]:
                place = f"row {other.row_numbers[first]}" + (
                    f" of {other.source}" if other is not table else ""
                )
                problem = f"{path} has the label {classes[label]!r} in {place}"
                raise table.error(
                    row, self.label, f"{problem}. Give each image one label, or its whole path."
                )
        rows = list(first_rows.values())
        pictures = Pictures(list(first_rows), self.channels, where=lambda i: table.where(rows[i], self.path))
        return [pictures], labels[rows]


def _folder_of(table: Any) -> str | None:
    return os.path.dirname(os.path.abspath(table)) if isinstance(table, str | os.PathLike) else None


class ImageFinder:
    """Finds the file a cell names, even with Windows' slashes and case, or without folder or extension."""

    def __init__(self, root: StrPath) -> None:
        self.root = os.fspath(root)

    def matches(self, cell: str) -> list[str]:
        name = os.path.normpath(cell.replace("\\", "/"))
        path = os.path.normpath(os.path.join(self.root, name))
        return [path] if os.path.isfile(path) else self._by_name.get(_loosely(name), [])

    def paths(self, table: Table, column: Column) -> list[str]:
        paths = []
        for row, cell in enumerate(table.text(column)):
            matches = self.matches(cell)
            if not matches:
                root = os.path.abspath(self.root)
                raise MissingDataError(
                    f"{table.where(row, column)}: there is no image {cell!r} in {root}. "
                    "Correct the name or root=, or remove the row."
                )
            if len(matches) > 1:
                raise table.error(
                    row, column, f"{cell!r} could be any of {matches[:3]}. Write its whole path."
                )
            paths.append(matches[0])
        return paths

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in walk_images(self.root):
            relative = _loosely(path[len(os.path.join(self.root, "")) :])
            names = {relative, os.path.basename(relative)}
            for name in names | {os.path.splitext(name)[0] for name in names}:
                index[name].append(os.path.normpath(path))
        return index


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
