import os
import random
import threading
import time

import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from jflaxit.dataset import DataLoader


class Jittered:
    """Draws from every kind of generator that a transform might use."""

    def __init__(self, seed=0):
        self.generator, self.offset = np.random.default_rng(seed), 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return np.array([np.random.rand(), random.random(), self.generator.random()]) + self.offset


class JitteredBatches(Jittered):
    def take_batch(self, indices):
        return np.stack([self[index] for index in indices])


class Reusing:
    def __init__(self):
        self.buffer = np.zeros(64)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.buffer[:] = index
        return self.buffer


class ReusingBatches(Reusing):
    def take_batch(self, indices):
        self.buffer[: len(indices)] = indices
        time.sleep(0.002)  # Long enough for another thread to overwrite it.
        return self.buffer[: len(indices), None]


class Failing:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 9:
            raise KeyError("sample nine")
        return index


class FailingBatches(Failing):
    def take_batch(self, indices):
        return np.array([self[index] for index in indices])


def two_epochs(dataset, **options):
    loader = DataLoader(dataset, batch_size=2, shuffle=True, **options)
    return np.concatenate([*loader, *loader])


def running():
    """The threads and worker processes that are alive. Resource trackers last as long as the interpreter."""
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return set(threading.enumerate()) | {child for child in children if "tracker" not in str(child.cmdline())}


def assert_nothing_runs_but(before):
    deadline = time.monotonic() + 10
    while running() - before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not running() - before


def test_draws_are_distinct_and_repeat_on_a_rerun():
    draws = two_epochs(Jittered())
    assert len(np.unique(draws)) == draws.size
    np.testing.assert_array_equal(two_epochs(Jittered()), draws)
    assert not np.isin(two_epochs(Jittered(), seed=1), draws).any()
    assert not np.isin(two_epochs(Jittered(seed=1))[:, 2], draws).any()


@pytest.mark.parametrize("dataset", [Jittered(), lambda: (Jittered()[i] for i in range(4))])
def test_loading_leaves_the_global_generators_as_they_were(dataset):
    def next_draws(load):
        np.random.seed(1), random.seed(1)
        load()
        return np.random.rand(), random.random()

    assert next_draws(lambda: two_epochs(dataset)) == next_draws(lambda: None)


def test_a_dataset_that_draws_by_the_batch_gives_the_same_bits_with_workers():
    np.testing.assert_array_equal(two_epochs(JitteredBatches(), num_workers=2), two_epochs(Jittered()))


def test_threads_read_batches_and_keep_their_order():
    readers = set()

    class Slow:
        def __len__(self):
            return 20

        def take_batch(self, indices):
            readers.add(threading.current_thread())
            time.sleep(0.004 * (indices[0] % 3))
            return indices

    np.testing.assert_array_equal(two_epochs(Slow(), num_workers=3), two_epochs(np.arange(20)))
    assert len(readers) > 2


@pytest.mark.parametrize(
    ("dataset", "workers"),
    [(Reusing(), 0), (ReusingBatches(), 2), (lambda: map(Reusing().__getitem__, range(12)), 0)],
)
def test_a_reused_buffer_gives_distinct_batches_with_prefetch(dataset, workers):
    batches = list(DataLoader(dataset, batch_size=2, prefetch=2, num_workers=workers))
    assert np.concatenate(batches)[:, 0].tolist() == list(range(12))


@pytest.mark.parametrize("dataset", [FailingBatches(), pytest.param(Failing(), marks=pytest.mark.extended)])
def test_break_and_a_failing_source_leave_nothing_running(dataset):
    jnp.zeros(1).block_until_ready()
    before = running()
    loader = DataLoader(dataset, batch_size=2, num_workers=2)
    for step, _ in enumerate(loader):
        if step == 1:
            assert running() - before
            break
    assert_nothing_runs_but(before)
    seen = []
    with pytest.raises(KeyError, match="sample nine"):
        for batch in loader:
            seen += batch.tolist()
    assert seen == list(range(8))
    assert_nothing_runs_but(before)


def test_processes_give_the_same_bits_see_changes_and_end_with_the_loader():
    class Local(Jittered):
        def __getitem__(self, index):
            return super().__getitem__(index), os.getpid()

    jnp.zeros(1).block_until_ready()
    before, dataset = running(), Local()
    loader = DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2)
    draws, pids = map(np.concatenate, zip(*loader, *loader, strict=True))
    np.testing.assert_array_equal(draws, two_epochs(Jittered()))
    assert os.getpid() not in pids
    assert len(set(pids)) <= 2
    dataset.offset = 5
    assert min(batch.min() for batch, _ in loader) >= 5
    del loader
    assert_nothing_runs_but(before)


@pytest.mark.extended
def test_a_memory_map_reaches_the_workers_as_a_map(tmp_path):
    class Mapped(Jittered):
        def __getitem__(self, index):
            return self.rows[index], self.rows.filename is not None

    np.save(tmp_path / "rows.npy", np.arange(24).reshape(12, 2))
    dataset = Mapped()
    dataset.rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    ((rows, mapped),) = DataLoader(dataset, batch_size=12, num_workers=1)
    assert rows.ravel().tolist() == list(range(24))
    assert mapped.all()


def test_a_dataset_that_cannot_be_sent_is_read_here_with_a_warning():
    dataset = Jittered()
    dataset.lock = threading.Lock()
    with pytest.warns(UserWarning, match="without workers.*lock"):
        np.testing.assert_array_equal(two_epochs(dataset, num_workers=2), two_epochs(Jittered()))
