"""The DataLoader: seeded batches from any dataset, from a position that can be saved."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jflaxit.dataset.checks import whole_number
from jflaxit.dataset.sources import open_source
from jflaxit.errors import DataError


class DataLoader:
    """Iterate over a dataset in batches. Each `iter()` is the next epoch."""

    def __init__(
        self,
        dataset: Any,
        backend: str = "jax",
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        seed: int = 0,
        num_workers: int = 0,
        collate_fn: Callable | None = None,
        batch_transform: Callable | None = None,
    ) -> None:
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.seed = whole_number("seed", seed, 0)
        self.batch_transform = batch_transform
        self._source = open_source(dataset, collate_fn)
        self.seek(0)

    def __len__(self) -> int:
        return (len(self._source) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def seek(self, epoch: int, batch: int = 0) -> None:
        """Make the next iteration epoch `epoch`, starting at batch `batch`. Both count from 0."""
        self._next = self._position = (epoch, batch)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._position[0], "batch": self._position[1]}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seek(state["epoch"], state["batch"])

    def peek(self, count: int) -> Any:
        """The first `count` samples as one batch: unshuffled, untransformed, and without moving on."""
        return self._source.read(np.arange(min(count, len(self._source))))

    def __iter__(self) -> Iterator[Any]:
        epoch, start = self._next
        self._next = (epoch + 1, 0)
        return self._run(epoch, start)

    def _run(self, epoch: int, start: int) -> Iterator[Any]:
        if not len(self):
            raise DataError("The dataset gives no batch.")
        n, size = len(self._source), self.batch_size
        order = np.random.default_rng([self.seed, epoch]).permutation(n) if self.shuffle else np.arange(n)
        for index in range(start, len(self)):
            batch = self._source.read(order[index * size : (index + 1) * size])
            if self.batch_transform:
                words = np.random.SeedSequence([self.seed, epoch, index]).generate_state(2)
                batch = self.batch_transform(batch, jax.random.wrap_key_data(words, impl="threefry2x32"))
            self._position = (epoch, index + 1)
            yield batch
        self._position = (epoch + 1, 0)
