"""A GAN step: the generator runs once, then D is updated, then G against the new D."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit.dataset import DataLoadersFactory
from jflaxit.engine.program import Program
from jflaxit.errors import ConfigError
from jflaxit.trainer import GenerateGanTrainer
from tests.helpers import LeastSquaresGan, Net, assert_same, blobs, gan, read_csv, weights


class Normed(Net):
    """BatchNorm without dropout, whose masks PyTorch could not repeat."""

    def __init__(self, seed, classes):
        super().__init__(layered=True, seed=seed, classes=classes)
        self.drop.rate = 0.0

    def __call__(self, x):
        # Otherwise D's BatchNorm would cancel G's last bias, and Adam would magnify its gradient's rounding.
        return jnp.tanh(super().__call__(x))


def torch_twin(module):
    import torch
    from torch import nn

    twin = nn.Sequential(nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
    twin.extend([nn.Linear(8, module.head.out_features), nn.Tanh()])
    twin[0].weight.data = torch.tensor(np.array(module.body.kernel[...]).T)
    twin[3].weight.data = torch.tensor(np.array(module.head.kernel[...]).T)
    twin[3].bias.data.zero_()
    return twin


def in_flax_terms(twin, batch_size):
    state = {name: value.numpy() for name, value in twin.state_dict().items()}
    # PyTorch averages each batch's unbiased variance and Flax the biased. Both start from a variance of 1.
    start = 0.9 ** state["1.num_batches_tracked"]
    return {
        "0.body.kernel": state["0.weight"].T,
        "0.head.kernel": state["3.weight"].T,
        "0.head.bias": state["3.bias"],
        "0.norm.scale": state["1.weight"],
        "0.norm.bias": state["1.bias"],
        "0.norm.mean": state["1.running_mean"],
        "0.norm.var": start + (state["1.running_var"] - start) * (batch_size - 1) / batch_size,
    }


@pytest.mark.extended
@pytest.mark.parametrize("d_turn", [1, 3])
def test_steps_equal_pytorchs_with_batchnorm_statistics(tmp_path, d_turn):
    import torch

    class Recording(LeastSquaresGan):
        def train_step(self, batch):
            super().train_step(batch)
            self.noises = self.noises.at[self.step].set(self.input)

    modules, real = (Normed(0, 5), Normed(1, 1)), blobs(56)[0]
    G, D = map(torch_twin, modules)
    data = DataLoadersFactory.from_datasets((real,), batch_size=8, shuffle=False)
    adam = {"lr": 0.01, "betas": (0.5, 0.999)}
    trainer = gan(tmp_path, Recording, 1, modules, data, {"optimizer": "Adam", **adam}, d_turn=d_turn)
    trainer.noises = jnp.zeros((8, 8, 5))
    trainer.train()

    optG, optD = (torch.optim.Adam(net.parameters(), **adam) for net in (G, D))
    for step, batch in enumerate(torch.tensor(real).split(8), 1):
        fake = G(torch.tensor(np.array(trainer.noises[step])))
        optD.zero_grad()
        (((D(batch) - 1) ** 2).mean() + (D(fake.detach()) ** 2).mean()).backward()
        optD.step()
        if step % d_turn == 0:
            optG.zero_grad()
            ((D(fake) - 1) ** 2).mean().backward()
            optG.step()
    assert_same(in_flax_terms(G, 8), weights(trainer.netG), 1e-5)
    assert_same(in_flax_terms(D, 8), weights(trainer.netD), 1e-5)


def test_the_generator_runs_once_in_a_step(tmp_path, monkeypatch):
    calls, programs, run = [], set(), Program.run
    monkeypatch.setattr(Program, "run", lambda self, *args: programs.add(self) or run(self, *args))

    class Wide(nnx.Module):
        """Nearly all of a step's arithmetic is its first product: once forward, once for the gradient."""

        def __init__(self):
            self.kernel = nnx.Param(jnp.full((500, 200), 1e-3))

        def __call__(self, noise):
            fake = jnp.tanh(noise @ self.kernel[...])[:, :5]
            jax.debug.callback(calls.append, fake.sum())
            return fake

    class Unpreviewed(LeastSquaresGan):
        def get_data_from_batch(self, batch, device):
            return batch

        def _watch_epoch(self):
            pass

    data = DataLoadersFactory.from_datasets((np.ones((192, 500), np.float32), blobs(192)[0]), batch_size=64)
    gan(tmp_path, Unpreviewed, 1, (Wide(), Net(classes=1)), data).train()
    jax.effects_barrier()
    assert len(calls) == 3
    (program,) = programs
    products = program._compiled.cost_analysis()["flops"] / (2 * 64 * 500 * 200)
    assert products == pytest.approx(2, abs=0.3)


class Penalized(LeastSquaresGan):
    """WGAN-GP."""

    def compute_d_loss(self):
        real, fake = self.ground_truth, self.fake
        between = real + jax.random.uniform(self.rng(), (len(real), 1)) * (fake - real)
        slope = jnp.linalg.norm(jax.grad(lambda x: self.netD(x).sum())(between), axis=1)
        loss = self.netD(fake).mean() - self.netD(real).mean() + ((slope - 1) ** 2).mean()
        return loss, {"LOSS_D": loss}


class PlainGanLoop:
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.step += 1
            self.input, self.ground_truth = self.get_data_from_batch(batch, self.device)
            self.fake = self.netG(self.input)
            self._train_iteration(self.optD, self.compute_d_loss, tag="Train_D")
            if self.step % self.d_turn == 0:
                self._train_iteration(self.optG, self.compute_g_loss, tag="Train_G")


@pytest.mark.extended
@pytest.mark.parametrize("cls", [LeastSquaresGan, Penalized])
def test_compiled_uncompiled_and_a_plain_loop_are_the_same_training(tmp_path, cls):
    def run(name, cls, **options):
        data = DataLoadersFactory.from_datasets(blobs(32), batch_size=8)
        trainer = gan(tmp_path / name, cls, 1, data=data, d_turn=2, **options)
        trainer.train()
        logs = (read_csv(tmp_path / name / f"Train_{side}.csv") for side in "DG")
        return weights(trainer.netG, trainer.netD), *logs

    compiled = run("compiled", cls)
    for other in run("eager", cls, jit=False), run("loop", type("Loop", (PlainGanLoop, cls), {})):
        for expected, found in zip(compiled, other, strict=True):
            assert_same(expected, found, 5e-6)


class Counting(nnx.Linear):
    def __init__(self, outputs):
        super().__init__(5, outputs, rngs=nnx.Rngs(0))
        self.updates = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.updates[...] += 1
        return super().__call__(x)


def test_d_turn_skips_the_generators_update_and_its_log_but_not_its_statistics(tmp_path):
    data = DataLoadersFactory.from_datasets(blobs(32), blobs(8, 1), batch_size=8)
    trainer = gan(tmp_path, modules=(Counting(5), Counting(1)), data=data, d_turn=3)
    history = trainer.train()
    assert trainer.netG.module.updates[...] == 8
    assert trainer.netD.module.updates[...] == 2 * 8 + 2
    assert list(read_csv(tmp_path / "Train_D.csv")["step"]) == list(range(1, 9))
    log = read_csv(tmp_path / "Train_G.csv")
    assert list(log) == ["step", "current_epoch", "LOSS_G"] and list(log["step"]) == [3, 6]
    assert list(history["Valid"]) == ["LOSS_D", "LOSS_G"]
    assert trainer.best.metric is None


@pytest.mark.extended
def test_each_step_has_new_noise_and_the_seed_repeats_it(tmp_path):
    class ShowsNoise(LeastSquaresGan):
        def compute_g_loss(self):
            return super().compute_g_loss()[0], {"noise": self.input[0, 0]}

    def noise(name, **options):
        gan(tmp_path / name, ShowsNoise, modules=(Counting(5), Counting(1)), opt={"lr": 0}, **options).train()
        return list(read_csv(tmp_path / name / "Train_G.csv")["noise"])

    first = noise("first")
    assert len(set(first)) == 6
    assert noise("again") == first
    assert set(noise("other", seed=1)).isdisjoint(first)


@pytest.mark.parametrize("norm", [nnx.SpectralNorm, nnx.WeightNorm])
def test_normalizing_a_kernel_leaves_the_stored_one_unchanged(tmp_path, norm):
    rngs = nnx.Rngs(0)
    layer = nnx.Linear(5, 3, kernel_init=nnx.initializers.normal(3), rngs=rngs)
    kernel = np.array(layer.kernel[...])
    trainer = gan(tmp_path, epochs=1, modules=(Counting(5), norm(layer, rngs=rngs)), opt={"lr": 0})
    trainer.train()
    effective = np.asarray(trainer.netD(np.eye(5, dtype=np.float32)))
    np.testing.assert_array_equal(trainer.netD.module.layer_instance.kernel[...], kernel)
    size = np.linalg.norm(effective, 2) if norm is nnx.SpectralNorm else np.linalg.norm(effective, axis=0)
    np.testing.assert_allclose(size, 1, atol=1e-3)


@pytest.mark.parametrize("option", [{"d_turn": 0}, {"d_turn": 1.5}, {"fid_every": 0}, {"fid_samples": 1}])
def test_a_bad_option_is_refused_by_name(tmp_path, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        gan(tmp_path, **option)


def test_a_missing_hook_fails_at_construction(tmp_path):
    class Half(GenerateGanTrainer):
        compute_d_loss = LeastSquaresGan.compute_d_loss

    with pytest.raises(TypeError, match="compute_g_loss"):
        gan(tmp_path, Half)
