"""A variational autoencoder (Kingma and Welling 2013): a network that draws noise and has three outputs."""

import jax.numpy as jnp
import optax
import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import FashionMNIST
from jflaxit.trainer import AutoEncoderTrainer

CODE = 8


def dense(before, after, rngs):
    return nnx.Sequential(nnx.Linear(before, 128, rngs=rngs), nnx.relu, nnx.Linear(128, after, rngs=rngs))


class Vae(nnx.Module):
    def __init__(self, rngs):
        self.encoder, self.decoder = dense(28 * 28, 2 * CODE, rngs), dense(CODE, 28 * 28, rngs)
        self.rngs = rngs

    def __call__(self, images):
        moments = self.encoder(images.reshape(len(images), -1))
        mean, log_variance = moments[:, :CODE], moments[:, CODE:]
        code = mean + jnp.exp(log_variance / 2) * self.rngs.normal(mean.shape)
        logits = self.decoder(code).reshape(images.shape)
        divergence = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(1) / 2
        return jnp.tanh(logits / 2), logits, divergence  # The first image output is the one previewed.


class VaeTrainer(AutoEncoderTrainer):
    def compute_loss(self):
        metrics = self.compute_valid()
        return metrics["loss"], metrics

    def compute_valid(self):
        images, logits, divergence = self.output
        entropy = optax.sigmoid_binary_cross_entropy(logits, (self.ground_truth + 1) / 2).sum((1, 2, 3))
        error = ((images - self.ground_truth) ** 2).mean()
        return {"loss": (entropy + divergence).mean(), "KL": divergence.mean(), "MSE": error}


def main(logdir: str = "log/vae", epochs: int = 6):
    net = Model(Vae(nnx.Rngs(0)))
    opt = Optimizer(net.parameters(), "Adam", lr=2e-3)
    trainer = VaeTrainer(logdir, epochs, None, net, opt, FashionMNIST(batch_size=50, size=28, sample=True))
    trainer.train()
    return trainer


if __name__ == "__main__":
    typer.run(main)
