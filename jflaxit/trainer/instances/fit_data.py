"""Which dataset a path holds: an image folder, or a table of image files, of texts or of numbers."""

import os
import re
import statistics
import warnings
from collections.abc import Sequence
from typing import Any

from jflaxit.dataset.augment import RandomFlip, RandomShift
from jflaxit.dataset.files.base import FileDataset
from jflaxit.dataset.files.cells import column_kind
from jflaxit.dataset.files.identifiers import is_id
from jflaxit.dataset.files.image_folder import ImageFolder
from jflaxit.dataset.files.image_store import ImageDataset
from jflaxit.dataset.files.image_table import ImageTable
from jflaxit.dataset.files.images import StrPath, is_image_name, read_image
from jflaxit.dataset.files.numeric_table import NumericTable
from jflaxit.dataset.files.table import Column, MissingColumnError, Table, read_table
from jflaxit.dataset.files.text_table import TextTable
from jflaxit.errors import ConfigError, DataError, MissingDataError

_TABLE_OPTIONS = {"label", "valid", "test", "class_names"}
_IMAGE_OPTIONS = {"size", "flip", "pretrained"}
_KINDS = {
    ImageFolder: ("an image folder", _IMAGE_OPTIONS),
    ImageTable: ("a table of image files", _TABLE_OPTIONS | _IMAGE_OPTIONS | {"image", "root"}),
    TextTable: ("a table of texts", _TABLE_OPTIONS | {"text"}),
    NumericTable: (
        "a numeric table",
        _TABLE_OPTIONS | {"task", "features", "ignore", "categorical", "decimal"},
    ),
}
# A pretrained network needs pixels to recognize anything, and a CPU pays for each of them.
_SIDES, _PRETRAINED_SIDES = (8, 64), (128, 160)
_ROWS_LOOKED_AT = 200
# Words in a cell, on average. Names and addresses have fewer.
_SENTENCE = 6
# Chinese and Japanese have no spaces, so each of their characters counts.
_WORD = re.compile(r"[\u3040-\u9fff]|(?<!\S)[^\W\d_]")


def open_data(path: StrPath, **options: Any) -> FileDataset:
    """The dataset that fits `path`. `options` are its arguments; `image` names a column of image files."""
    if not os.path.exists(path):
        raise MissingDataError(f"There is no file or folder {os.path.abspath(path)}. Check the path.")
    kind: Any = ImageFolder
    if not os.path.isdir(path):
        table = _read(path, options.get("label", "label"))
        kind, column = _kind_of_table(table, options)
        options |= column
    description, allowed = _KINDS[kind]
    if unused := sorted(options.keys() - allowed - {"valid_size"}):
        raise ConfigError(f"{path} is read as {description}, to which {unused[0]}= does not apply.")
    if kind is NumericTable and "features" not in options:  # The label alone finds its header, too.
        return kind(table, **options)
    if not issubclass(kind, ImageDataset):
        return kind(path, **options)
    sides = _PRETRAINED_SIDES if options.pop("pretrained", None) else _SIDES
    size, flip = options.pop("size", None), options.pop("flip", False)
    if "image" in options:
        options["path"] = options.pop("image")
    if size is None:
        # Without a split, which would search the files for copies.
        paths = kind(path, **options | {"valid_size": 0}).dataset_train.paths
        usual = statistics.median_low(max(read_image(each).shape) for each in paths[:: len(paths) // 5 + 1])
        size = min(max(usual, sides[0]), sides[1])
    # Mirroring is not the default: it would make "b" and "d", or left and right, one class.
    return kind(path, size=size, augment=[RandomFlip()] * flip + [RandomShift(size // 16)], **options)


def _read(path: StrPath, label: Column) -> Table:
    try:
        return read_table(path, [label])
    except MissingColumnError as error:
        advice = "Name the one to predict with label=. Without a header, give positions (with --no-header)."
        raise DataError(f"{error.args[0]} {advice}") from error


def _kind_of_table(table: Table, options: dict[str, Any]) -> tuple[type, dict[str, Column]]:
    path, label = table.source, options.get("label", "label")
    if "image" in options or "text" in options:
        return ImageTable if "image" in options else TextTable, {}
    left_out = {table.position(name) for name in [label, *options.get("ignore", ())]}
    samples = {
        name: _sample(table, place)
        for place, name in enumerate(table.names)
        if place not in left_out and name != ""
    }
    files = [name for name, cells in samples.items() if 2 * sum(map(is_image_name, cells)) > len(cells)]
    if len(files) > 1:
        raise ConfigError(f"{path} names image files in the columns {files}. Choose one with image=.")
    if files:
        return ImageTable, {"image": files[0]}
    texts = [name for name, cells in samples.items() if str(name).lower() == "text" or _is_prose(cells)]
    varying = [name for name, cells in samples.items() if len(set(cells)) > 1]
    others = (name for name in varying if name not in texts and str(name).lower() not in ("id", "index"))
    ids = (column_kind(table, name)[0] == "number" and is_id(table, name) for name in others)
    if len(texts) == 1 and (str(texts[0]).lower() == "text" or all(ids)):
        return TextTable, {"text": texts[0]}
    if long := [name for name in texts if _words_in(samples[name]) >= _SENTENCE * len(samples[name]) > 0]:
        raise ConfigError(
            f"{path} holds sentences in {long[0]!r} beside other columns, and one network cannot learn from "
            "both. Name that column with text= to learn from its words, or with ignore= to use the rest."
        )
    if texts:
        warnings.warn(f"To learn from the words in {texts[0]!r} instead, name it with text=.", stacklevel=2)
    return NumericTable, {}


def _sample(table: Table, place: int) -> list[str]:
    cells = table.columns[place][:: len(table) // _ROWS_LOOKED_AT + 1]
    return [cell.strip() for cell in cells if cell.strip()]


def _words_in(cells: Sequence[str]) -> int:
    return sum(len(_WORD.findall(cell)) for cell in cells)


def _is_prose(cells: Sequence[str]) -> bool:
    return 2 * len(set(cells)) > len(cells) and _words_in(cells) >= 2 * len(cells)
