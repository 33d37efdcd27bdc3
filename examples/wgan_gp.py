"""WGAN-GP (Gulrajani et al. 2017) on points around a circle: a gradient inside a loss hook."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.trainer import GenerateGanTrainer


class WganGpTrainer(GenerateGanTrainer):
    d_turn = 5
    penalty_weight = 1.0

    def compute_d_loss(self):
        real, fake = self.ground_truth, self.fake
        between = real + jax.random.uniform(self.rng(), (len(real), 1)) * (fake - real)
        slope = jnp.linalg.norm(jax.grad(lambda x: self.netD(x).sum())(between), axis=1)
        distance = self.netD(real).mean() - self.netD(fake).mean()
        loss = self.penalty_weight * ((slope - 1) ** 2).mean() - distance
        return loss, {"distance": distance, "slope": slope.mean()}

    def compute_g_loss(self):
        loss = -self.netD(self.fake).mean()
        return loss, {"LOSS_G": loss}


def network(sizes, seed):
    rngs = nnx.Rngs(seed)
    first, middle, last = (nnx.Linear(a, b, rngs=rngs) for a, b in pairwise(sizes))
    return Model(nnx.Sequential(first, nnx.leaky_relu, middle, nnx.leaky_relu, last))


def main(logdir: str = "log/wgan_gp", epochs: int = 4):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 64_000)
    data = DataLoadersFactory.from_datasets((3 * np.stack([np.cos(angles), np.sin(angles)], 1),))
    netG, netD = network([2, 64, 64, 2], seed=0), network([2, 64, 64, 1], seed=1)
    optG, optD = (Optimizer(net.parameters(), "Adam", 0.6, lr=2e-3, betas=(0.5, 0.9)) for net in (netG, netD))
    trainer = WganGpTrainer(logdir, epochs, None, netG, netD, optG, optD, data, latent_shape=2)
    trainer.train()
    return trainer


if __name__ == "__main__":
    typer.run(main)
