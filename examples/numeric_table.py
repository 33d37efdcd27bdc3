"""Predict a class from a table of numbers and categories.

python examples/numeric_table.py passengers.csv --label survived
"""

import argparse

import optax
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import NumericTable
from jflaxit.trainer import ClassificationTrainer


class TableTrainer(ClassificationTrainer):
    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--label", default="label", help="the column to predict")
    parser.add_argument("--ignore", nargs="*", default=[], help="columns to leave out")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--logdir", default="log/numeric_table")
    args = parser.parse_args(argv)

    data = NumericTable(args.table, args.label, task="classification", ignore=args.ignore, batch_size=32)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(data.num_features, 64, rngs=rngs), nnx.relu, nnx.Linear(64, data.num_class, rngs=rngs)
    net = Model(nnx.Sequential(*layers))
    opt = Optimizer(net.parameters(), "AdamW", lr=3e-3)
    return TableTrainer(args.logdir, args.epochs, None, net, opt, data, data.num_class).train()


if __name__ == "__main__":
    main()
