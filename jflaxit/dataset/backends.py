"""Thin adapters that let PyTorch's DataLoader or tf.data run an epoch, in the order that the plan sets."""

import pickle
from contextlib import closing
from typing import Any

import jax
import numpy as np

from jflaxit.dataset.collate import adopt, map_fields, take_rows
from jflaxit.dataset.libraries import TfSamples
from jflaxit.dataset.plan import Plan
from jflaxit.dataset.sources import Batches, Indexed, Stream
from jflaxit.dataset.workers import worker_count
from jflaxit.errors import ConfigError, import_extra

BACKENDS = ("jax", "pytorch", "tensorflow")


def check_pairing(backend: str, source: Indexed | Stream, num_workers: int, options: dict[str, Any]) -> None:
    """Refuse, with the reason, what a backend cannot do."""
    if backend not in BACKENDS:
        raise ConfigError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    if options and backend != "pytorch":
        raise ConfigError(
            f"DataLoader has no argument {', '.join(options)}. Only backend='pytorch' passes further ones on."
        )
    if backend == "pytorch":
        import_extra("torch", "torchvision")
        if "sampler" in options or "batch_sampler" in options:
            raise ConfigError(
                "This loader sets the order itself. For a sampler, pass your own PyTorch DataLoader as the "
                "dataset."
            )
        if isinstance(source, Stream) and num_workers > 0:
            raise ConfigError(
                "Each PyTorch worker would read the whole stream, and samples would repeat. Use "
                "num_workers=0. If the dataset divides itself among workers, pass your own PyTorch "
                "DataLoader as the dataset."
            )
    if backend == "tensorflow":
        import_extra("tensorflow", "tensorflow")
        by_batch = isinstance(source, Indexed) and source.by_batch
        if not by_batch and not (isinstance(source.dataset, TfSamples) and source.collate_fn is None):
            raise ConfigError(
                "backend='tensorflow' takes arrays, Hugging Face datasets and tf.data, with no collate_fn: "
                "it would run other Python code on its own threads, where seeds do not hold. "
                "Use backend='jax'."
            )


class _Tasks:
    """What PyTorch sees as a map dataset: its keys are the plan's tasks, its items are batches."""

    def __init__(self, source: Indexed, plan: Plan) -> None:
        self.source, self.plan = source, plan

    def __getitem__(self, task: tuple[int, np.ndarray]) -> Any:
        return self.source.read(self.plan, task)

    def __reduce__(self) -> tuple:
        from jflaxit.pickling import pickled

        return _unpickled_tasks, (pickled((self.source, self.plan)),)


def _unpickled_tasks(state: bytes) -> _Tasks:
    return _Tasks(*pickle.loads(state))  # Written by the worker's parent.


def _unchanged(batch: Any) -> Any:
    return batch


def pytorch_batches(
    source: Indexed | Stream, plan: Plan, num_workers: int, options: dict[str, Any]
) -> Batches:
    import torch

    # A generator of its own keeps the loader from drawing on the global one.
    options = {"batch_size": None, "collate_fn": _unchanged, "generator": torch.Generator(), **options}
    if isinstance(source, Stream):
        with closing(source.batches(plan)) as batches:
            stream = type("Batches", (torch.utils.data.IterableDataset,), {"__iter__": lambda _: batches})
            yield from torch.utils.data.DataLoader(stream(), **options)
        return
    count = num_workers if num_workers >= 0 else worker_count(source, num_workers)
    if count:
        from loky.backend import get_context

        # PyTorch's default is to fork, which can hang once JAX runs.
        options.setdefault("multiprocessing_context", get_context("loky"))
    tasks = source.tasks(plan)
    yield from torch.utils.data.DataLoader(_Tasks(source, plan), sampler=tasks, num_workers=count, **options)


def tensorflow_batches(source: Indexed | Stream, plan: Plan, num_workers: int) -> Batches:
    if isinstance(source, Indexed):
        return _tensorflow_gather(source, plan, num_workers)
    pipeline = source.dataset.dataset
    if plan.shuffle:
        seed = int(plan.shuffler().integers(2**31))
        pipeline = pipeline.shuffle(plan.buffer_size, seed=seed, reshuffle_each_iteration=False)
    if plan.batch_size:
        pipeline = pipeline.batch(plan.batch_size, drop_remainder=plan.drop_last)
    batches = pipeline.skip(plan.start).prefetch(2).as_numpy_iterator()
    return (take_rows(adopt(batch), plan.rows) for batch in batches)


def _tensorflow_gather(source: Indexed, plan: Plan, num_workers: int) -> Batches:
    import tensorflow as tf

    tasks = list(source.tasks(plan))
    if not tasks:
        return
    example, safe = source.try_for_threads(plan, tasks[0])
    if not safe:
        raise ConfigError(
            "This dataset draws at random or reuses a buffer, so tf.data's threads cannot read it. "
            "Use backend='jax'."
        )
    fields, structure = jax.tree.flatten(example)
    types = [tf.string if field.dtype.kind in "USO" else tf.as_dtype(field.dtype) for field in fields]
    errors: list[Exception] = []

    def read(position: int) -> list[np.ndarray]:
        try:
            batch = jax.tree.leaves(source.read_unseeded(plan, tasks[position]))
        except Exception as error:
            errors.append(error)
            raise
        return [field.astype(object) if field.dtype.kind == "U" else field for field in batch]

    def restore(like: np.ndarray, field: np.ndarray) -> np.ndarray:
        is_text = like.size and isinstance(like.flat[0], str)  # TensorFlow gives text back as bytes.
        return np.char.decode(field.astype(bytes)) if is_text else np.array(field)

    pipeline = tf.data.Dataset.range(len(tasks)).map(
        lambda position: tuple(tf.numpy_function(read, [position], types)),
        num_parallel_calls=tf.data.AUTOTUNE if num_workers < 0 else max(num_workers, 1),
        deterministic=True,
    )
    try:
        for batch in pipeline.prefetch(2).as_numpy_iterator():
            yield map_fields(restore, example, jax.tree.unflatten(structure, batch))
    except tf.errors.OpError as wrapped:
        raise (errors or [wrapped])[0] from None
