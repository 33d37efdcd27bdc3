"""The batches of what a user gives to `predict` or `evaluate`: in order, each sample once, not augmented."""

import copy
import os
from typing import Any

import jax
import numpy as np

from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.augment import Compose
from jflaxit.dataset.factory import SPLITS
from jflaxit.dataset.loader import is_loader
from jflaxit.errors import ConfigError, DataError
from jflaxit.trainer.single.export import preprocessing_of

_BATCH_SIZE = 64


def batches_of(data: Any, datasets: DataLoadersFactory, labelled: bool, at_least: int = 1) -> DataLoader:
    """`at_least` is the smallest batch size that is worth a call."""
    if isinstance(data, DataLoadersFactory):
        raise ConfigError(f"Give one split of the {type(data).__name__}, such as its loader_valid.")
    if data is None:
        raise DataError("The data is None. If that is a split which the dataset lacks, give other data.")
    for split in SPLITS:
        if data is getattr(datasets, f"dataset_{split}"):
            data = getattr(datasets, f"loader_{split}")
    if isinstance(data, DataLoader):
        loader = copy.copy(data)  # The original keeps its settings and its place in the epoch.
        loader.shuffle = loader.drop_last = False
        if data is datasets.loader_train:
            loader.batch_transform = getattr(data.batch_transform, "evaluate", None)
        loader.seek(0)
        return loader
    chain = Compose(datasets.augment)
    options: dict[str, Any] = {
        "batch_transform": chain.evaluate if chain.fixed_steps else None,
        "channels_last": datasets.channels_last,
    }
    if is_loader(data):
        return DataLoader(data, **options)
    size = max(datasets.batch_size or _BATCH_SIZE, at_least)
    if (read := _read_files(data, datasets, labelled)) is not None:
        return DataLoader(read, batch_size=size, num_workers=-1, **options)
    if isinstance(data, np.ndarray | jax.Array | tuple | dict):
        return DataLoader(data, batch_size=size, **options)
    return DataLoader(data, batch_size=datasets.batch_size, collate_fn=datasets.collate_fn, **options)


def _read_files(data: Any, datasets: Any, labelled: bool) -> Any:
    """A dataset of raw inputs, or None if `data` is something else."""
    if (preprocessing := preprocessing_of(datasets)) is None:
        return None
    from jflaxit.predict.raw import RawReader

    reader = RawReader(preprocessing)
    is_file = isinstance(data, str | os.PathLike | dict) or hasattr(data, "columns")
    if labelled:
        from jflaxit.trainer.single.labelled_files import read_labelled

        return read_labelled(data, datasets, reader.encode) if is_file else None
    is_listed = isinstance(data, list | tuple) or hasattr(data, "tolist")
    return reader.read(data)[1] if (is_file or is_listed) and reader.is_raw(data) else None
