"""A run for the tests to kill: python -m tests.checkpoint.killable classifier|gan LOGDIR EPOCHS [slowly]."""

import sys
import time

import jax
import numpy as np

from jflaxit.dataset import DataLoadersFactory
from tests.helpers import Classifier, Net, blobs, classifier, cross_entropy, gan


class Annealed(Classifier):
    def train_epoch(self):
        self.weight *= 0.99
        super().train_epoch()

    def compute_loss(self):
        loss = 0.7 * self.weight * cross_entropy(self.output, self.labels)
        return loss, {"CEP": loss} | ({"late": self.weight} if self.current_epoch > 2 else {})


def build(kind, logdir, epochs, slowly):
    def jitter(batch, key):
        time.sleep(0.005 if slowly else 0)  # So that a run lasts long enough to be hit anywhere.
        noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=batch[0].shape)
        return batch[0] + 0.1 * noise, batch[1]

    data = DataLoadersFactory.from_datasets(blobs(1200), blobs(16, 1), batch_size=8, augment=jitter)
    opt = {"optimizer": "Adam", "lr": 0.01, "lr_decay": 0.9, "ema": 0.9}
    options = {"epochs": epochs, "data": data, "save_every": 0.05 if slowly else 60}
    if kind == "gan":
        return gan(logdir, opt=opt, d_turn=2, **options)
    opt |= {"position_type": "step", "decay_position": 37, "lr_decay": 0.99, "accumulate": 4}
    trainer = classifier(logdir, Annealed, module=Net(layered=True), opt=opt, **options)
    trainer.weight = 1.0
    return trainer


if __name__ == "__main__":
    build(sys.argv[1], sys.argv[2], int(sys.argv[3]), "slowly" in sys.argv).train(resume=True)
