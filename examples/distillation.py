"""Distillation (Hinton et al. 2015): a small student learns from a frozen teacher, and sees no label."""

import optax
import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import FashionMNIST
from jflaxit.trainer import ClassificationTrainer


class TeacherTrainer(ClassificationTrainer):
    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


class StudentTrainer(TeacherTrainer):
    temperature = 3.0

    def __init__(self, *args, teacher):
        super().__init__(*args)
        # No optimizer here holds the teacher's weights, and eval() fixes its BatchNorm statistics.
        self.teacher = teacher.eval()

    def compute_loss(self):
        targets = nnx.softmax(self.teacher(self.input) / self.temperature)
        loss = optax.kl_divergence(nnx.log_softmax(self.output / self.temperature), targets).mean()
        return self.temperature**2 * loss, {"KL": loss}


class Net(nnx.Module):
    def __init__(self, width, rngs):
        self.hidden, self.scores = nnx.Linear(28 * 28, width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)

    def __call__(self, images):
        return self.scores(nnx.relu(self.norm(self.hidden(images.reshape(len(images), -1)))))


def main(logdir: str = "log/distillation", epochs: int = 4):
    data = FashionMNIST(batch_size=50, size=28, sample=True)
    teacher, student = Model(Net(256, nnx.Rngs(0))), Model(Net(16, nnx.Rngs(1)))
    opt = Optimizer(teacher.parameters(), "Adam", lr=1e-3)
    TeacherTrainer(f"{logdir}/teacher", epochs, None, teacher, opt, data, 10).train()
    opt = Optimizer(student.parameters(), "Adam", lr=1e-2)
    trainer = StudentTrainer(f"{logdir}/student", epochs, None, student, opt, data, 10, teacher=teacher)
    trainer.train()
    return trainer


if __name__ == "__main__":
    typer.run(main)
