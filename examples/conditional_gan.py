"""A GAN that draws the class of garment it is asked for (Mirza and Osindero 2014)."""

import jax
import jax.numpy as jnp
import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import FashionMNIST
from jflaxit.trainer import GenerateGanTrainer

SIDE, LATENT = 16, 16


class Generator(nnx.Module):
    def __init__(self, rngs):
        self.classes = nnx.Embed(10, 128, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.hidden, self.pixels = nnx.Linear(LATENT, 128, rngs=rngs), nnx.Linear(128, SIDE**2, rngs=rngs)

    def __call__(self, request):
        noise, labels = request
        x = nnx.relu(self.hidden(noise) + self.classes(labels))
        return nnx.tanh(self.pixels(x)).reshape(-1, SIDE, SIDE, 1)


class Discriminator(nnx.Module):
    """It has a score for each class, and answers with that of the label."""

    def __init__(self, rngs):
        self.hidden, self.scores = nnx.Linear(SIDE**2, 128, rngs=rngs), nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, images, labels):
        scores = self.scores(nnx.leaky_relu(self.hidden(images.reshape(len(images), -1)), 0.2))
        return (scores * jax.nn.one_hot(labels, 10)).sum(-1)


class ConditionalGanTrainer(GenerateGanTrainer):
    def get_data_from_batch(self, batch, device):
        noise, real = super().get_data_from_batch(batch, device)
        self.labels = batch[1]
        return (noise, self.labels), real

    def compute_d_loss(self):
        real, fake = self.netD(self.ground_truth, self.labels), self.netD(self.fake, self.labels)
        loss = (nnx.softplus(-real) + nnx.softplus(fake)).mean()
        return loss, {"LOSS_D": loss}

    def compute_g_loss(self):
        loss = nnx.softplus(-self.netD(self.fake, self.labels)).mean()
        return loss, {"LOSS_G": loss}


def main(logdir: str = "log/conditional_gan", epochs: int = 20):
    data = FashionMNIST(batch_size=50, size=SIDE, sample=True)
    netG, netD = Model(Generator(nnx.Rngs(0))), Model(Discriminator(nnx.Rngs(1)))
    optG, optD = (Optimizer(net.parameters(), "Adam", lr=1e-3, betas=(0.5, 0.99)) for net in (netG, netD))
    trainer = ConditionalGanTrainer(logdir, epochs, None, netG, netD, optG, optD, data, LATENT)
    # The grid of each epoch gets a column for each of the first eight classes.
    trainer.fixed_input = jax.random.normal(jax.random.key(0), (64, LATENT)), jnp.arange(64) % 8
    trainer.train()
    return trainer


if __name__ == "__main__":
    typer.run(main)
