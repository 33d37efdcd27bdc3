"""Small networks, data and trainers that many tests share."""

import csv
import itertools
import signal
from contextlib import contextmanager

import jax
import numpy as np
import optax
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.trainer import ClassificationTrainer, GenerateGanTrainer


class Net(nnx.Module):
    def __init__(self, layered=False, seed=0, classes=3):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Linear(5, 8, use_bias=not layered, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs) if layered else None
        self.drop = nnx.Dropout(0.3, rngs=rngs) if layered else None
        self.head = nnx.Linear(8, classes, rngs=rngs)

    def features(self, x):
        x = self.body(x)
        return nnx.tanh(self.drop(self.norm(x)) if self.norm else x)

    def __call__(self, x):
        return self.head(self.features(x))


class Convolutional(nnx.Module):
    def __init__(self):
        self.conv, self.head = nnx.Conv(1, 4, (3, 3), 2, rngs=nnx.Rngs(0)), Net().head

    def __call__(self, x):
        return self.head(nnx.max_pool(nnx.tanh(self.conv(x)), (2, 2), (2, 2)).reshape(len(x), 8))


def blobs(count=24, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    return (rng.normal(size=(count, 5)) + 2 * np.eye(3, 5)[labels]).astype(np.float32), labels


def cross_entropy(scores, labels):
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


class Classifier(ClassificationTrainer):
    def compute_loss(self):
        loss = cross_entropy(self.output, self.labels)
        return loss, {"CEP": loss}

    def compute_valid(self):
        return {"ACC": (self.output.argmax(-1) == self.labels).mean(), **Classifier.compute_loss(self)[1]}


class PlainLoop(Classifier):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.step += 1
            self.input, self.ground_truth, self.labels = self.get_data_from_batch(batch, self.device)
            self.output = self.net(self.input)
            self._train_iteration(self.opt, self.compute_loss, tag="Train")


def classifier(
    logdir, cls=Classifier, epochs=2, module=None, data=None, opt=None, valid=False, gpus=None, **options
):
    net = Model(module or Net(), verbose=False)
    data = data or DataLoadersFactory.from_datasets(blobs(), blobs(8, 1) if valid else None, batch_size=8)
    optimizer = Optimizer(net.parameters(), **({"optimizer": "SGD", "lr": 0.1} | (opt or {})))
    return cls(logdir, epochs, gpus, net, optimizer, data, 3, **options)


class LeastSquaresGan(GenerateGanTrainer):
    def compute_d_loss(self):
        loss = ((self.netD(self.ground_truth) - 1) ** 2).mean() + (self.netD(self.fake) ** 2).mean()
        return loss, {"LOSS_D": loss}

    def compute_g_loss(self):
        loss = ((self.netD(self.fake) - 1) ** 2).mean()
        return loss, {"LOSS_G": loss}


def gan(logdir, cls=LeastSquaresGan, epochs=2, modules=None, data=None, opt=None, **options):
    modules = modules or (Net(layered=True, classes=5), Net(layered=True, seed=1, classes=1))
    nets = [Model(module, verbose=False) for module in modules]
    opts = [Optimizer(net.parameters(), **({"optimizer": "SGD", "lr": 0.05} | (opt or {}))) for net in nets]
    data = data or DataLoadersFactory.from_datasets(blobs(), batch_size=8)
    return cls(logdir, epochs, None, *nets, *opts, data, (5,), **options)


def ctrl_c_at(number):
    """An augmentation that changes nothing, and presses Ctrl-C when it is given that many batches."""
    batches = itertools.count(1)

    def press(batch, key):
        if next(batches) == number:
            signal.raise_signal(signal.SIGINT)
        return batch

    return press


def weights(*models):
    """Parameters and layer state, as NumPy copies."""
    return {
        f"{index}.{name}": np.array(cell.value)
        for index, model in enumerate(models)
        for name, cell in model.saved_cells().items()
    }


def assert_same(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def read_csv(path):
    """The columns as arrays, with NaN for empty cells."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return {key: np.array([float(row[key] or "nan") for row in rows]) for key in rows[0]}


@contextmanager
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
