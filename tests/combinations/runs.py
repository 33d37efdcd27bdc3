"""Builds a small run from any choice of features, interrupts it, and reads what it left."""

from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jflaxit import Model, Optimizer, distributed
from jflaxit.dataset import DataLoadersFactory
from jflaxit.dataset.augment import RandomFlip, RandomShift
from jflaxit.engine import Engine
from jflaxit.trainer import AutoEncoderTrainer
from tests.helpers import Classifier, LeastSquaresGan, PlainLoop, ctrl_c_at

IMAGE = (4, 4, 1)
BATCH, STEPS_IN_EPOCH = 8, 4


class NnxNet(nnx.Module):
    def __init__(self, shape, seed):
        rngs, self.shape = nnx.Rngs(seed), shape
        self.body = nnx.Linear(16, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)
        self.drop = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8, int(np.prod(shape)), rngs=rngs)

    def __call__(self, x):
        x = nnx.tanh(self.drop(self.norm(self.body(x.reshape(len(x), -1)))))
        return self.head(x).reshape(len(x), *self.shape)


class LinenNet(linen.Module):
    shape: tuple[int, ...]

    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(8, use_bias=False, name="body")(x.reshape(len(x), -1))
        x = linen.BatchNorm(not train, momentum=0.9, name="norm")(x)
        x = linen.tanh(linen.Dropout(0.2, deterministic=not train)(x))
        return linen.Dense(int(np.prod(self.shape)), name="head")(x).reshape(len(x), *self.shape)


class AutoEncoder(AutoEncoderTrainer):
    def compute_loss(self):
        loss = ((self.output - self.ground_truth) ** 2).mean()
        return loss, {"MSE": loss}

    def compute_valid(self):
        return self.compute_loss()[1]


class WganGp(LeastSquaresGan):
    def compute_d_loss(self):
        real, fake = self.ground_truth, self.fake
        between = real + jax.random.uniform(self.rng(), (len(real), 1, 1, 1)) * (fake - real)
        slopes = jax.grad(lambda x: self.netD(x).sum())(between)
        penalty = ((jnp.sqrt((slopes**2).sum((1, 2, 3)) + 1e-12) - 1) ** 2).mean()
        loss = self.netD(fake).mean() - self.netD(real).mean() + 10 * penalty
        return loss, {"LOSS_D": loss, "penalty": penalty}

    def compute_g_loss(self):
        loss = -self.netD(self.fake).mean()
        return loss, {"LOSS_G": loss}


TEMPLATES = {
    "classifier": Classifier,
    "autoencoder": AutoEncoder,
    "gan": LeastSquaresGan,
    "wgan-gp": WganGp,
    "plain loop": PlainLoop,
}


def images(count, seed=0):
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(size=(count, *IMAGE))
    return (0.5 * noise + 0.5 * (labels - 1).reshape(-1, 1, 1, 1)).astype(np.float32), labels


class Indexable:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


DATA = {
    "stream": lambda x, y: lambda: (yield from zip(x, y, strict=True)),
    "indexable": Indexable,
    "arrays": lambda x, y: (x, y),
}


@dataclass(frozen=True)
class Case:
    template: str = "classifier"
    module: str = "nnx"
    data: str = "arrays"
    accumulate: int = 1
    ema: float | None = None
    clip: bool = False
    schedule: bool = False
    step_decay: bool = False
    d_turn: int = 1
    precision: str = "float32"
    jit: bool = True
    augment: bool = False
    short_last_batch: bool = False

    @property
    def is_gan(self):
        return "gan" in self.template


def _model(case, shape, seed=0):
    if case.module == "nnx":
        return Model(NnxNet(shape, seed), verbose=False)
    return Model(LinenNet(shape), example_input=jnp.zeros((1, 16)), seed=seed, verbose=False)


def _optimizer(case, net):
    options = {"lr": optax.cosine_decay_schedule(0.02, 12) if case.schedule else 0.02}
    if case.clip:
        options |= {"clip_norm": 0.5, "clip_value": 0.2}
    if case.step_decay:
        options |= {"lr_decay": 0.8, "decay_position": 3, "position_type": "step"}
    return Optimizer(net.parameters(), "Adam", accumulate=case.accumulate, ema=case.ema, **options)


def build(case, logdir, stop=None, epochs=2, data=None, devices=(), **options):
    """The trainer for `case`, with Ctrl-C pressed while it reads the batch of step `stop`."""
    if data is None:
        train = DATA[case.data](*images(BATCH * STEPS_IN_EPOCH - 3 * case.short_last_batch))
        augment = [RandomFlip(), RandomShift(1)] * case.augment + [ctrl_c_at(stop)]
        valid = DATA[case.data](*images(BATCH, 1))
        data = DataLoadersFactory.from_datasets(train, valid, batch_size=BATCH, augment=augment)
    if case.is_gan:
        nets, last = [_model(case, IMAGE), _model(case, (1,), 1)], [16]
        options["d_turn"] = case.d_turn
    elif case.template == "autoencoder":
        nets, last = [_model(case, IMAGE)], []
    else:
        nets, last = [_model(case, (3,))], [3]
    parts = *nets, *(_optimizer(case, net) for net in nets), data, *last
    options |= {"precision": case.precision, "jit": case.jit}
    return TEMPLATES[case.template](logdir, epochs, list(devices), *parts, **options)


def interrupt(trainer):
    """Train until Ctrl-C. Small steps would run many to a call, so that it could not stop at each of them."""
    run = Engine.run

    def one_step_to_a_call(engine, step, batches, between=lambda: None):
        return run(engine, step, batches, lambda: min(between() or 1, 1))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "run", one_step_to_a_call)
        trainer.train()
    return trainer


def parts(trainer):
    """Each model with its optimizer."""
    if hasattr(trainer, "netG"):
        return {"G": (trainer.netG, trainer.optG), "D": (trainer.netD, trainer.optD)}
    return {"net": (trainer.net, trainer.opt)}


def state(trainer):
    """Copies of the trained weights, the layer state, and the optimizers' rates, moments and averages."""
    tree = {
        name: {
            "weights": {key: cell.value for key, cell in net.saved_cells().items()},
            "averages": {key: cell.value for key, cell in opt.averages.items()},
            "optimizer": (opt.rate.value, opt.state.value),
        }
        for name, (net, opt) in parts(trainer).items()
    }
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.array(distributed.on_host(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def outcome(trainer):
    """All that must not depend on an interruption, in forms that are equal only if the bits are."""
    tables = [path for path in Path(trainer.logdir).glob("*.csv") if path.stem != "performance"]
    return (
        {name: array.tobytes() for name, array in state(trainer).items()}
        | {path.name: path.read_bytes() for path in tables}
        | {"history": repr(trainer.history), "step": trainer.step, "best": repr(trainer.best)}
    )
