"""CycleGAN (Zhu et al. 2017), as a new template with four networks and two optimizers.

It learns to turn garments into negatives and back, and never sees a garment with its own negative.
"""

import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory, FashionMNIST
from jflaxit.trainer import SupTrainer

SIDE = 12


class CycleGanTrainer(SupTrainer):
    cycle_weight = 10.0

    def __init__(self, logdir, nepochs, to_b, to_a, judge_a, judge_b, datasets):
        super().__init__(nepochs, logdir)
        self.to_b, self.to_a, self.judge_a, self.judge_b = to_b, to_a, judge_a, judge_b
        self.optG = Optimizer(to_b.parameters() + to_a.parameters(), "Adam", lr=5e-3, betas=(0.5, 0.99))
        self.optD = Optimizer(judge_a.parameters() + judge_b.parameters(), "Adam", lr=5e-3, betas=(0.5, 0.99))
        self.datasets = datasets

    def train_step(self, batch):
        self.a, self.b = batch
        self.fake_b, self.fake_a = self.to_b(self.a), self.to_a(self.b)
        self._train_iteration(self.optD, self.compute_d_loss, tag="Train_D")
        self._train_iteration(self.optG, self.compute_g_loss, tag="Train_G")

    def judged_as(self, target, a, b):
        return ((self.judge_a(a) - target) ** 2 + (self.judge_b(b) - target) ** 2).mean()

    def compute_d_loss(self):
        loss = (self.judged_as(1, self.a, self.b) + self.judged_as(0, self.fake_a, self.fake_b)) / 2
        return loss, {"LOSS_D": loss}

    def compute_g_loss(self):
        cycle = (abs(self.to_a(self.fake_b) - self.a) + abs(self.to_b(self.fake_a) - self.b)).mean()
        adversarial = self.judged_as(1, self.fake_a, self.fake_b)
        return adversarial + self.cycle_weight * cycle, {"adversarial": adversarial, "cycle": cycle}


def generator(seed):
    """It maps each pixel by itself, which is all that a negative needs. At first it draws plain grey."""
    rngs = nnx.Rngs(seed)
    last = nnx.Linear(8, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
    return Model(nnx.Sequential(nnx.Linear(1, 8, rngs=rngs), nnx.tanh, last))


def judge(seed):
    rngs = nnx.Rngs(seed)
    hidden, score = nnx.Linear(SIDE**2, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)
    return Model(nnx.Sequential(lambda x: x.reshape(len(x), -1), hidden, nnx.leaky_relu, score))


def main(logdir: str = "log/cyclegan", epochs: int = 10):
    garments, _ = next(iter(FashionMNIST(batch_size=2000, size=SIDE, sample=True).loader_train))
    data = DataLoadersFactory.from_datasets((garments[:1000], -garments[1000:]), batch_size=20)
    trainer = CycleGanTrainer(logdir, epochs, generator(0), generator(1), judge(2), judge(3), data)
    trainer.train()
    return trainer


if __name__ == "__main__":
    typer.run(main)
