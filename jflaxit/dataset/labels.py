"""Find a dataset's classes without reading its samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jflaxit.dataset.arrays import Arrays
from jflaxit.dataset.collate import is_a, target_of
from jflaxit.dataset.libraries import HuggingFaceRows
from jflaxit.dataset.sources import Indexed
from jflaxit.errors import DataError


def _whole(dataset: Any) -> Any:
    while is_a(dataset, "torch.utils.data", "Subset", "DataLoader"):
        dataset = dataset.dataset
    return dataset


def class_names_of(dataset: Any) -> list[str] | None:
    """torchvision's `classes`, or the names of a Hugging Face dataset's one class column."""
    dataset = _whole(dataset)
    if column := _class_column(dataset):
        return list(dataset.features[column].names)
    names = getattr(dataset, "classes", None)
    return [str(name) for name in names] if isinstance(names, list | tuple) else None


def check_class_ids(train: Any, other: Any, split: str) -> None:
    """torchvision numbers each folder's classes by themselves, so a missing one shifts the others."""
    if not (hasattr(_whole(other), "class_to_idx") or _class_column(other)):
        return  # Its `classes` may be a mere list of what occurs.
    ids = {name: number for number, name in enumerate(class_names_of(train) or ())}
    for number, name in enumerate(class_names_of(other) or ()):
        if ids.get(name, number) != number:
            raise DataError(
                f"The class {name!r} is {ids[name]} in training but {number} in the {split} split. Give both "
                "the same classes, or read the folders with jflaxit.dataset.ImageFolder."
            )


def _class_column(dataset: Any) -> str | None:
    if not is_a(dataset, "datasets", "Dataset", "IterableDataset"):
        return None
    columns = [
        name for name, kind in (dataset.features or {}).items() if is_a(kind, "datasets", "ClassLabel")
    ]
    return columns[0] if len(columns) == 1 else None


def class_labels(source: Indexed) -> np.ndarray | None:
    """One class for each sample, to stratify by. None if they are not at hand or are no classes."""
    dataset = source.dataset.dataset if isinstance(source.dataset, HuggingFaceRows) else source.dataset
    if column := _class_column(dataset):
        labels = dataset.select_columns(column).with_format("arrow")[:][column].to_numpy()
    elif isinstance(dataset, Arrays) and isinstance(dataset.arrays, Mapping):
        labels = target_of(dataset.arrays)
    elif isinstance(dataset, Arrays):
        labels = dataset.arrays[-1] if isinstance(dataset.arrays, tuple) else None
    else:
        labels = getattr(dataset, "targets", getattr(dataset, "labels", None))
    try:
        labels = np.asarray(labels)
    except ValueError:  # Rows of different lengths.
        return None
    if labels.dtype.kind not in "biuU" or labels.shape not in (
        (len(source.dataset),),
        (len(source.dataset), 1),
    ):
        return None
    labels = labels if source.rows is None else labels[source.rows]
    # Whole numbers that hardly repeat are a regression's targets.
    return labels if 2 * len(np.unique(labels)) <= len(labels) else None
