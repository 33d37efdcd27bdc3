"""Classify images whose paths and labels stand in an annotation CSV.

python examples/image_table.py annotations.csv --root photos --path filename --label class
"""

import argparse

import optax
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import ImageTable
from jflaxit.dataset.augment import RandomFlip, RandomShift
from jflaxit.models import ConvNet
from jflaxit.trainer import ClassificationTrainer


class ImageTrainer(ClassificationTrainer):
    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--root", help="the folder of the images, if it is not the table's")
    parser.add_argument("--path", default="path", help="the column of file names")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--valid", help="a table to validate on, instead of a fifth of the rows")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--logdir", default="log/image_table")
    args = parser.parse_args(argv)

    augment = [RandomFlip(), RandomShift(args.size // 16)]
    data = ImageTable(
        args.table, args.root, args.path, args.label, args.size, valid=args.valid, augment=augment
    )
    net = Model(ConvNet(data.num_class, args.size, rngs=nnx.Rngs(0)))
    steps = args.epochs * data.nsteps_train
    rate = optax.warmup_cosine_decay_schedule(1e-4, 4e-3, steps // 5, steps)
    opt = Optimizer(net.parameters(), "AdamW", lr=rate, weight_decay=0.05)
    return ImageTrainer(args.logdir, args.epochs, None, net, opt, data, data.num_class).train()


if __name__ == "__main__":
    main()
