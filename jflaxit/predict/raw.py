"""Raw inputs (image files, sentences, table rows) as the arrays that a model was trained on."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jflaxit.checks import holds_numbers
from jflaxit.dataset.files.delimited import name_key, read_lines
from jflaxit.dataset.files.image_table import ImageFinder
from jflaxit.dataset.files.images import is_image_name
from jflaxit.dataset.files.layout import all_images
from jflaxit.dataset.files.preprocessing import load_preprocessor
from jflaxit.dataset.files.table import Column, read_table
from jflaxit.errors import ConfigError, DataError, MissingDataError

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


class ImagesOnDemand:
    """A dataset that decodes a batch at a time, so that a folder of any size fits in memory."""

    def __init__(self, paths: Sequence[str], decode: Callable, labels: np.ndarray | None = None) -> None:
        self._paths, self._decode, self._labels = paths, decode, labels

    def __len__(self) -> int:
        return len(self._paths)

    def take_batch(self, indices: np.ndarray) -> Any:
        images = self._decode([self._paths[index] for index in indices])
        return images if self._labels is None else (images, self._labels[indices])


class RawReader:
    """Reads what a dataset's `preprocessing` describes."""

    def __init__(self, preprocessing: Mapping[str, Any]) -> None:
        self._kind, self._column = preprocessing["preprocessor"], preprocessing.get("column", "path")
        self.encode: Any = load_preprocessor(preprocessing)

    def is_raw(self, inputs: Any) -> bool:
        """False for what has been encoded already: numeric arrays, or a tuple that starts with one."""
        if _is_numeric(inputs) and self._kind == "FeatureEncoder":
            raise DataError(
                "A bare array does not say which column is which, nor whether it is scaled. Give a file, a "
                "DataFrame or a dict of columns; or give features that are encoded already as a tuple, (x,)."
            )
        return not _is_numeric(inputs[0] if isinstance(inputs, tuple) and inputs else inputs)

    def read(self, inputs: Any, column: Column | None = None, root: Any = None) -> tuple[list[Any], Any]:
        """A name for each input, and a dataset of them. `column` and `root` replace those of training."""
        if root is not None and self._kind != "ImagePreprocessor":
            raise ConfigError("root= is for a table of image files, and this model does not take images.")
        if isinstance(inputs, os.PathLike) and os.path.isdir(inputs) and self._kind != "ImagePreprocessor":
            raise DataError(f"{inputs} is a folder, and this model does not take images. Give it a table.")
        if self._kind == "FeatureEncoder":
            if column is not None:
                raise ConfigError("column= does not apply: this model reads the columns it was trained on.")
            return self._rows(inputs)
        name = self._column if column is None else column
        if self._kind == "TextVectorizer":
            texts = self._texts(inputs, name, is_table=column is not None)
            return texts, self.encode(texts)
        paths = _image_paths(inputs, name, root)
        return paths, ImagesOnDemand(paths, self.encode)

    def _rows(self, inputs: Any) -> tuple[list[Any], np.ndarray]:
        if isinstance(inputs, Mapping) and not any(map(np.ndim, inputs.values())):
            inputs = [inputs]
        if isinstance(inputs, list | tuple):
            if not all(isinstance(row, Mapping) and row.keys() == inputs[0].keys() for row in inputs):
                raise DataError("Give each row as a dict with the same columns, and None for a gap.")
            if not inputs:
                return [], np.empty((0, len(self.encode.feature_names)), np.float32)
            inputs = {name: [row[name] for row in inputs] for name in inputs[0]}
        table = self.encode.read(inputs)
        return list(table.row_numbers), self.encode(table)

    @staticmethod
    def _texts(inputs: Any, column: Column, is_table: bool) -> list[str]:
        if isinstance(inputs, str):
            if inputs.lower().endswith(_TABLE_SUFFIXES) and (" " not in inputs or os.path.exists(inputs)):
                raise DataError(
                    f"Is {inputs!r} a file or a text? Pass Path({inputs!r}) for the one, [{inputs!r}] for "
                    "the other."
                )
            return [inputs]
        if isinstance(inputs, os.PathLike) and Path(inputs).suffix.lower() == ".txt" and not is_table:
            lines = [line.strip() for line in read_lines(Path(inputs)) if line.strip()]
            if not _starts_a_table(lines[0], column):
                return lines
        if _is_table(inputs):
            return read_table(inputs, [column], keep_empty=True).text(column)
        return _listed(inputs)


def _starts_a_table(line: str, column: Column) -> bool:
    cells = line.replace('"', "").translate(str.maketrans(";|\t", ",,,")).split(",")
    return "\t" in line if isinstance(column, int) else name_key(column) in map(name_key, cells)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and holds_numbers(value)


def _is_table(value: Any) -> bool:
    return isinstance(value, str | os.PathLike | Mapping) or hasattr(value, "columns")


def _listed(inputs: Any) -> list[Any]:
    try:
        return list(inputs)
    except TypeError:
        raise DataError(f"Give a list of inputs or a file of them, not a {type(inputs).__name__}.") from None


def _image_paths(inputs: Any, column: Column, root: Any) -> list[str]:
    if isinstance(inputs, str | os.PathLike):
        path = os.fspath(inputs)
        if os.path.isdir(path):
            return all_images(path)
        if not os.path.exists(path):
            raise MissingDataError(f"There is no file or folder {os.path.abspath(path)}. Check the path.")
        if is_image_name(path) or not path.lower().endswith(_TABLE_SUFFIXES):
            return [path]
        root = os.path.dirname(path) if root is None else root
    if _is_table(inputs):
        return ImageFinder(root or ".").paths(read_table(inputs, [column], keep_empty=True), column)
    paths = _listed(inputs)
    if others := [each for each in paths if not isinstance(each, str | os.PathLike)]:
        raise DataError(f"Give the images' paths, or one array of them, not a {type(others[0]).__name__}.")
    return list(map(os.fspath, paths))
