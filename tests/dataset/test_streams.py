import itertools
import tracemalloc

import numpy as np
import pytest

from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.errors import DataError


def flat(loader):
    return np.concatenate(list(loader)).tolist()


@pytest.mark.parametrize("count", [3, 500])
def test_a_peek_at_a_one_shot_generator_loses_no_sample(count):
    data = DataLoadersFactory.from_datasets((i for i in range(count)), batch_size=2, shuffle=False)
    assert data.nsteps_train is None
    assert data.samples_train.tolist() == list(range(min(count, 16)))
    next(iter(data.loader_train))
    data.batch_size = 4
    assert flat(data.loader_train) == list(range(count))


def test_a_peek_changes_no_draw_of_a_one_shot_generator():
    def run(peek_at):
        loader = DataLoader((np.random.rand() for _ in range(40)), batch_size=1)
        values = []
        for step, batch in enumerate(loader):
            if step == peek_at:
                loader.peek(16)
            values += batch.tolist()
        return values, loader.peek(16).tolist()

    values, first = run(peek_at=None)
    assert len(set(values)) == 40
    assert first == values[:16]
    assert run(peek_at=2) == (values, first)


@pytest.mark.parametrize("count", [3, 500])
def test_a_second_epoch_of_a_one_shot_generator_is_an_error(count):
    loader = DataLoader((i for i in range(count)), batch_size=2)
    flat(loader)
    with pytest.raises(DataError, match="Pass the function"):
        next(iter(loader))


def test_a_one_shot_generator_that_raised_does_not_pass_for_a_short_one():
    loader = DataLoader((1 // (3 - i) for i in range(9)), batch_size=2)
    with pytest.raises(ZeroDivisionError):
        flat(loader)
    with pytest.raises(DataError, match="only once"):
        flat(loader)


def test_break_closes_an_endless_stream():
    closed = []

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    for _ in DataLoader(endless, batch_size=4, shuffle=True, prefetch=2):
        break
    assert closed == [True]


def test_the_batches_before_a_failure_arrive_despite_prefetch():
    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in DataLoader(lambda: (i + 0 // (4 - i) for i in range(9)), batch_size=2, prefetch=3):
            seen += batch.tolist()
    assert seen == [0, 1, 2, 3]


def test_the_memory_of_a_shuffled_stream_does_not_grow_with_its_length():
    def peak(count):
        samples = (np.zeros(2000) for _ in range(count))
        tracemalloc.start()
        assert sum(map(len, DataLoader(samples, batch_size=8, shuffle=True, shuffle_buffer=16))) == count
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1000) < 1.3 * peak(200)
