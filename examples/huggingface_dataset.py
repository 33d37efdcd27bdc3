"""Classify the images of a Hugging Face dataset that has `image` and `label` columns, all of one size.

pip install ".[huggingface]"
python examples/huggingface_dataset.py zalando-datasets/fashion_mnist
"""

import argparse

import datasets
import optax
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.trainer import ClassificationTrainer


class ImageTrainer(ClassificationTrainer):
    def get_data_from_batch(self, batch, device):
        # A batch is a dict of the dataset's columns. Scaling here makes it part of the compiled step.
        pixels = batch["image"]
        return pixels.reshape(len(pixels), -1) / 127.5 - 1, batch["label"]

    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a name on the Hub, or a folder that load_dataset reads")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--logdir", default="log/huggingface_dataset")
    args = parser.parse_args(argv)

    train = datasets.load_dataset(args.dataset, split="train").select_columns(["image", "label"])
    data = DataLoadersFactory.from_datasets(train, valid_size=0.1)
    features, classes = data.samples_train["image"][0].size, len(data.class_names)
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(features, 128, rngs=rngs), nnx.relu, nnx.Linear(128, classes, rngs=rngs)
    net = Model(nnx.Sequential(*layers))
    opt = Optimizer(net.parameters(), "Adam", lr=1e-3)
    return ImageTrainer(args.logdir, args.epochs, None, net, opt, data, classes).train()


if __name__ == "__main__":
    main()
