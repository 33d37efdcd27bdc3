"""Time training in bfloat16 against float32, in alternating epochs: python -m benchmarks.precision."""

import statistics
import tempfile
import time
from itertools import pairwise

import numpy as np
from flax import nnx

from benchmarks.features import Classifier
from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.models import ConvNet


def mlp(*widths, rngs):
    layers = [(nnx.Linear(*pair, rngs=rngs), nnx.relu) for pair in pairwise(widths)]
    return nnx.Sequential(
        *(layer for pair in layers for layer in pair), nnx.Linear(widths[-1], 10, rngs=rngs)
    )


#: The network, a sample's shape, the batch size and the steps of an epoch.
CASES = {
    "MLP 1024-256-128, batch 64": (lambda rngs: mlp(1024, 256, 128, rngs=rngs), (1024,), 64, 256),
    "MLP 4 x 1024, batch 1024": (lambda rngs: mlp(*[1024] * 4, rngs=rngs), (1024,), 1024, 4),
    "ConvNet, batch 64": (lambda rngs: ConvNet(10, rngs=rngs), (32, 32, 3), 64, 8),
}


def speedup(network, shape, batch, steps, folder):
    rng = np.random.default_rng(0)
    arrays = rng.random((batch * steps, *shape), np.float32), rng.integers(0, 10, batch * steps)
    trainers = []
    for precision in ("float32", "bfloat16"):
        net = Model(network(nnx.Rngs(0)), verbose=False)
        parts = (
            Optimizer(net.parameters(), "Adam", lr=1e-4),
            DataLoadersFactory.from_datasets(arrays, batch_size=batch),
        )
        trainers.append(Classifier(f"{folder}/{precision}", 1, [], net, *parts, 10, precision=precision))

    def seconds(trainer):
        start = time.perf_counter()
        trainer.train_epoch()
        return time.perf_counter() - start

    return statistics.median([seconds(trainers[0]) / seconds(trainers[1]) for _ in range(12)][1:])


if __name__ == "__main__":
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {speedup(*case, scratch):.2f}x", flush=True)
