import time

import numpy as np
import pytest
from flax import nnx

from jflaxit.dataset import DataLoadersFactory
from tests.combinations.runs import interrupt, outcome
from tests.helpers import blobs, classifier, ctrl_c_at

X, Y = blobs(32)


def samples():
    yield from zip(X, Y, strict=True)


def batches():
    yield from zip(np.split(X, 4), np.split(Y, 4), strict=True)


class Noisy:
    """Draws from a generator of its own and from the global one, and differs by epoch."""

    def __init__(self):
        self.generator, self.epoch = np.random.default_rng(0), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for x, y in samples():
            yield (x + self.generator.random(5) + np.random.rand() + self.epoch).astype(np.float32), y


def build(logdir, stream, stop=None, epochs=2, batch_size=8):
    data = DataLoadersFactory.from_datasets(stream, batch_size=batch_size, augment=ctrl_c_at(stop))
    trainer = classifier(logdir, epochs=epochs, module=nnx.Linear(5, 3, rngs=nnx.Rngs(0)), data=data)
    trainer.writes_predictor = False
    return trainer


@pytest.mark.parametrize(
    ("make", "stop", "options"),
    [
        pytest.param(lambda: samples, 4, {}, id="generator function, before its end is known"),
        pytest.param(lambda: batches, 7, {"batch_size": None}, id="ready batches"),
        pytest.param(Noisy, 6, {}, id="iterable that draws"),
        pytest.param(samples, 2, {"epochs": 1}, id="one-shot generator"),
    ],
)
def test_a_shuffled_stream_stopped_in_mid_epoch_goes_on_to_the_bit(tmp_path, make, stop, options):
    whole = build(tmp_path / "whole", make(), **options)
    whole.train()
    assert interrupt(build(tmp_path / "cut", make(), stop, **options)).step == stop
    resumed = build(tmp_path / "cut", make(), **options)
    resumed.train(resume=True)
    assert outcome(resumed) == outcome(whole)


def test_ctrl_c_does_not_wait_for_many_more_batches_of_a_slow_stream(tmp_path):
    def slow():
        for _ in range(20):
            time.sleep(0.05)
            yield X[:8], Y[:8]

    data = DataLoadersFactory.from_datasets(slow, batch_size=None, shuffle=False, augment=ctrl_c_at(2))
    trainer = classifier(tmp_path, module=nnx.Linear(5, 3, rngs=nnx.Rngs(0)), data=data)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert 1 <= trainer.step <= 10  # Half a second's worth of batches.
