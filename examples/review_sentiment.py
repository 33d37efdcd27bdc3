"""Classify reviews, or any short texts, from a table of texts and labels.

python examples/review_sentiment.py reviews.csv --text review --label sentiment
"""

import argparse

import optax
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import TextTable
from jflaxit.models import TextNet
from jflaxit.trainer import ClassificationTrainer


class TextTrainer(ClassificationTrainer):
    def compute_loss(self):
        targets = optax.smooth_labels(nnx.one_hot(self.labels, self.num_class), 0.1)
        loss = optax.softmax_cross_entropy(self.output, targets).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of labels")
    parser.add_argument("--valid", help="a table to validate on, instead of a fifth of the rows")
    parser.add_argument("--words", type=int, default=48, help="how many words of each text to read")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--logdir", default="log/review_sentiment")
    args = parser.parse_args(argv)

    data = TextTable(args.table, args.text, args.label, sequence_length=args.words, valid=args.valid)
    net = Model(TextNet(data.vocab_size, data.num_class, rngs=nnx.Rngs(0)))
    rate = optax.cosine_decay_schedule(4e-3, args.epochs * data.nsteps_train)
    opt = Optimizer(net.parameters(), "AdamW", lr=rate, weight_decay=0.05)
    return TextTrainer(args.logdir, args.epochs, None, net, opt, data, data.num_class).train()


if __name__ == "__main__":
    main()
