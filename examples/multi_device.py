"""Train images from an annotation CSV on every device of every process, resuming if the job is restarted.

python examples/multi_device.py annotations.csv
srun python examples/multi_device.py annotations.csv --logdir /shared/log/run
"""

import jax
import optax
import typer
from flax import nnx

from jflaxit import Model, Optimizer, distributed
from jflaxit.dataset import ImageTable
from jflaxit.dataset.augment import RandomFlip
from jflaxit.models import ConvNet
from jflaxit.trainer.instances import FashionClassTrainer


def main(table: str, logdir: str = "log/multi_device", size: int = 32, epochs: int = 10):
    distributed.initialize()
    batch_size = 16 * jax.device_count()
    data = ImageTable(
        table, path="path", label="label", size=size, batch_size=batch_size, augment=RandomFlip()
    )
    net = Model(ConvNet(data.num_class, size, rngs=nnx.Rngs(0)))
    rate = optax.cosine_decay_schedule(3e-3, epochs * data.nsteps_train)
    opt = Optimizer(net.parameters(), "AdamW", lr=rate)
    # Its two hooks, cross-entropy and accuracy, suit any classifier.
    FashionClassTrainer(logdir, epochs, "all", net, opt, data, data.num_class).dist_train(resume=True)


if __name__ == "__main__":
    typer.run(main)
