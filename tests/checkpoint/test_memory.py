"""How many times over a run holds its weights on the device."""

import gc

import jax
import numpy as np
import pytest
from flax import nnx

from jflaxit.checkpoint import snapshot
from jflaxit.engine.program import Program
from jflaxit.errors import DivergedError
from tests.helpers import Classifier, PlainLoop, assert_same, classifier, weights

WIDTH = 37


def wide(logdir, cls, epochs):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        *(nnx.Linear(*sizes, rngs=rngs) for sizes in ((5, WIDTH), (WIDTH, WIDTH), (WIDTH, 3)))
    )
    return classifier(logdir, cls, epochs, module, opt={"optimizer": "Adam", "lr": 0.01}, save_every=1e6)


def on_a_small_device(monkeypatch):
    monkeypatch.setattr(snapshot, "_memory_of", lambda device: 1000)


# A weight and its two moments, with what the user's module shows meanwhile or with one whole snapshot.
@pytest.mark.parametrize(("is_small", "most"), [(True, 4), (False, 7)])
@pytest.mark.parametrize("cls", [Classifier, PlainLoop])
def test_old_states_do_not_pile_up_on_the_device(tmp_path, monkeypatch, cls, is_small, most):
    counts, run = [], Program.run

    def counting(*args):
        results = run(*args)
        trainer._run.saving.store.wait()  # A save holds its snapshot until it is done.
        gc.collect()
        counts.append(
            len({a.unsafe_buffer_pointer() for a in jax.live_arrays() if a.shape == (WIDTH, WIDTH)})
        )
        return results

    wide(tmp_path, cls, 1).train()
    if is_small:
        on_a_small_device(monkeypatch)
    monkeypatch.setattr(Program, "run", counting)
    trainer = wide(tmp_path, cls, 4)
    trainer.net.check_point_pos = [2]
    gc.collect()
    gc.freeze()  # Or each collection would go through all that other tests have left.
    try:
        trainer.train(resume=True)
    finally:
        gc.unfreeze()
    assert 3 <= max(counts) <= most


def test_a_snapshot_on_the_host_is_saved_and_returned_to_as_one_on_the_device(tmp_path, monkeypatch):
    class Diverges(Classifier):
        def compute_loss(self):
            loss, metrics = super().compute_loss()
            return loss / (self.step != self.bad_step), metrics

    whole = wide(tmp_path / "whole", Classifier, 4)
    whole.train()
    on_a_small_device(monkeypatch)
    trainer = wide(tmp_path / "run", Diverges, 3)
    trainer.bad_step = 5
    with pytest.raises(DivergedError):
        trainer.train()
    assert trainer.step == 3 and {type(a) for a in trainer._run.saving.latest.arrays.values()} == {np.ndarray}
    trainer.bad_step = 0
    trainer.train()
    resumed = wide(tmp_path / "run", Classifier, 4)
    resumed.train(resume=True)
    assert_same(weights(whole.net), weights(resumed.net), 1e-6)
