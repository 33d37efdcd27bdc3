"""A further labelled folder or table, read with the classes, vocabulary and scaling of a dataset."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jflaxit.dataset import ImageTable, NumericTable, TextTable
from jflaxit.dataset.files.cells import column_kind
from jflaxit.dataset.files.labels import class_ids, unknown_class
from jflaxit.dataset.files.layout import all_images, image_folders, unwrapped
from jflaxit.dataset.files.table import read_table
from jflaxit.errors import DataError
from jflaxit.predict.raw import ImagesOnDemand


def read_labelled(source: Any, datasets: Any, encode: Callable) -> Any:
    names = datasets.class_names
    is_folder = isinstance(source, str | os.PathLike) and os.path.isdir(source)
    if is_folder and names and not isinstance(datasets, NumericTable | TextTable):
        return _class_folders(source, names, encode)
    if not isinstance(datasets, ImageTable | NumericTable | TextTable):
        raise DataError(f"{source!s:.200} is not a folder of this dataset's classes. Give one, or arrays.")
    table = read_table(source, [datasets.label])
    if isinstance(datasets, NumericTable) and names is None:
        return encode(table), datasets._numbers(table, column_kind(table, datasets.label)[1])
    ids = class_ids(table, datasets.label, names)
    if isinstance(datasets, ImageTable):
        return ImagesOnDemand(datasets.paths_in(table, source), encode, ids)
    return encode(table.text(datasets.text) if isinstance(datasets, TextTable) else table), ids


def _class_folders(root: Any, names: list[str], encode: Callable) -> ImagesOnDemand:
    folders = image_folders(unwrapped(root, names))
    if not folders:
        raise DataError(f"{root} has no class folders, so its images have no labels. Use predict().")
    if unknown := sorted(folders.keys() - set(names)):
        raise DataError(f"{folders[unknown[0]]}: {unknown_class(unknown[0], names)}")
    files = {names.index(name): all_images(folder) for name, folder in folders.items()}
    ids = np.repeat(list(files), [len(paths) for paths in files.values()])
    return ImagesOnDemand([path for paths in files.values() for path in paths], encode, ids)
