import jax
import numpy as np
import pytest
from flax import nnx

from jflaxit.dataset import DataLoadersFactory
from tests.combinations.runs import interrupt, outcome
from tests.helpers import LeastSquaresGan, assert_same, blobs, ctrl_c_at, gan, weights


class WithoutNoise(LeastSquaresGan):
    def get_data_from_batch(self, batch, device):
        return batch


def linear_pair():
    return [nnx.Linear(5, size, rngs=nnx.Rngs(size)) for size in (5, 1)]


def by_hand(params, batches, d_turn, accumulate, lr):
    """A linear least-squares GAN in which each side counts its own gradients."""

    def run(params, side, x):
        return x @ params[f"{side}.kernel"] + params[f"{side}.bias"]

    def d_loss(params, noise, real):
        return ((run(params, 1, real) - 1) ** 2 + run(params, 1, run(params, 0, noise)) ** 2).mean()

    def g_loss(params, noise, real):
        return ((run(params, 1, run(params, 0, noise)) - 1) ** 2).mean()

    sides = [("1.", jax.jit(jax.grad(d_loss)), 1, []), ("0.", jax.jit(jax.grad(g_loss)), d_turn, [])]
    for step, batch in enumerate(batches, 1):
        for side, gradient, every, gathered in sides:
            if step % every == 0:
                gathered.append(gradient(params, *batch))
            if len(gathered) == accumulate:
                mean = {name: np.mean([each[name] for each in gathered], 0) for name in params}
                params = {name: p - lr * mean[name] * name.startswith(side) for name, p in params.items()}
                gathered.clear()
    return params


def test_each_side_accumulates_the_gradients_of_its_own_turns_across_epochs(tmp_path):
    noise, real = blobs(40, 1)[0], blobs(40)[0]
    data = DataLoadersFactory.from_datasets((noise, real), batch_size=8, shuffle=False)
    trainer = gan(tmp_path, WithoutNoise, 3, linear_pair(), data, {"accumulate": 3, "lr": 0.05}, d_turn=2)
    batches = 3 * list(zip(np.split(noise, 5), np.split(real, 5), strict=True))
    expected = by_hand(weights(trainer.netG, trainer.netD), batches, 2, 3, 0.05)
    trainer.train()
    assert_same(expected, weights(trainer.netG, trainer.netD), 1e-5)


@pytest.mark.extended
def test_a_gan_stopped_within_both_accumulations_and_between_turns_goes_on_to_the_bit(tmp_path):
    def build(name, stop=None):
        data = DataLoadersFactory.from_datasets(blobs(32), batch_size=8, augment=ctrl_c_at(stop))
        opt = {"momentum": 0.5, "accumulate": 3, "ema": 0.8}
        return gan(tmp_path / name, modules=linear_pair(), data=data, opt=opt, d_turn=2)

    whole = build("whole")
    whole.train()
    cut = interrupt(build("cut", stop=5))
    assert [int(opt.state.value["gathered"]) for opt in (cut.optD, cut.optG)] == [2, 2] and cut.step == 5
    resumed = build("cut")
    resumed.train(resume=True)
    assert outcome(resumed) == outcome(whole)
