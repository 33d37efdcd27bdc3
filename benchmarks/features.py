"""Time each feature as users call it, compilation included, on an input and on one ten times as large.

python -m benchmarks.features [WORD ...]    # only the features named with one of the words
"""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import optax
import typer
from flax import nnx
from PIL import Image

from jflaxit import Model, Optimizer, Predictor
from jflaxit.assessment import FID_score, KID_score
from jflaxit.dataset import DataLoadersFactory, ImageFolder, NumericTable, TextTable, augment
from jflaxit.parallel import SupParallelTrainer
from jflaxit.trainer import AutoEncoderTrainer, ClassificationTrainer, GenerateGanTrainer

SAMPLES, FILES, SIDE = 5_000, 500, 16


class Classifier(ClassificationTrainer):
    def compute_loss(self):
        loss = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return loss, {"CEP": loss}

    def compute_valid(self):
        return self.compute_loss()[1]


class OwnLoop(Classifier):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.step += 1
            self.input, self.ground_truth, self.labels = self.get_data_from_batch(batch, self.device)
            self.output = self.net(self.input)
            self._train_iteration(self.opt, self.compute_loss)


class OwnLoopOfSteps(Classifier):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.train_step(batch)


class Autoencoder(AutoEncoderTrainer):
    def compute_loss(self):
        loss = ((self.output - self.ground_truth) ** 2).mean()
        return loss, {"MSE": loss}

    def compute_valid(self):
        return self.compute_loss()[1]


class Gan(GenerateGanTrainer):
    def compute_d_loss(self):
        return ((self.netD(self.ground_truth) - 1) ** 2 + self.netD(self.fake) ** 2).mean(), {}

    def compute_g_loss(self):
        return ((self.netD(self.fake) - 1) ** 2).mean(), {}


def samples(scale):
    rng = np.random.default_rng(0)
    return rng.random((SAMPLES * scale, SIDE, SIDE, 1), np.float32), rng.integers(0, 10, SAMPLES * scale)


def network(inputs, *shape):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(inputs, 64, rngs=rngs), nnx.relu, nnx.Linear(64, int(np.prod(shape)), rngs=rngs)
    return Model(nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers, lambda x: x.reshape(-1, *shape)))


def trainer(scale, template=Classifier, logdir="run", train=None, augment=None, **options):
    x, y = samples(scale)
    valid = x[: len(x) // 5], y[: len(x) // 5]
    data = DataLoadersFactory.from_datasets(train or (x, y), valid, augment=augment)
    nets, last = {
        Autoencoder: lambda: ([network(SIDE**2, SIDE, SIDE, 1)], []),
        Gan: lambda: ([network(8, SIDE, SIDE, 1), network(SIDE**2, 1)], [8]),
    }.get(template, lambda: ([network(SIDE**2, 10)], [10]))()
    opts = [Optimizer(net.parameters(), "Adam", lr=1e-3) for net in nets]
    return template(logdir, 2, [], *nets, *opts, data, *last, **options)


def trained(scale):
    (done := trainer(scale)).train()
    return done


def resume(scale):
    trained(scale)
    return partial(trainer(scale).train, resume=True)


def stream(scale):
    x, y = samples(scale)
    return trainer(scale, train=lambda: zip(x, y, strict=True)).train


def sweep(scale):
    sets = [{"task_id": seed % 2, "seed": seed} for seed in range(scale)]
    return SupParallelTrainer(
        sets, lambda params: trainer(1, logdir=params["logdir"], seed=params["seed"])
    ).train


def score(function, scale):
    return partial(function, samples(scale)[0], samples(scale)[0] ** 2, lambda x: x.reshape(len(x), -1))


def folder(scale):
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (FILES * scale, 32, 32, 3), "u1")
    ):
        Path("images", str(index % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"images/{index % 4}/{index}.jpg")
    return "images"


def texts(scale):
    words = np.random.default_rng(0).zipf(1.3, (SAMPLES * scale, 12)) % 5000
    rows = (f"{' '.join(f'w{word}' for word in row)},c{row[0] % 4}\n" for row in words)
    Path("texts.csv").write_text("text,label\n" + "".join(rows))
    return "texts.csv"


def numbers(scale):
    values = np.random.default_rng(0).normal(size=(SAMPLES * scale, 20))
    header = ",".join([*(f"x{column}" for column in range(20)), "label"])
    np.savetxt("numbers.csv", np.c_[values, values[:, 0] > 0], "%.4g", ",", header=header, comments="")
    return "numbers.csv"


def command(*arguments):
    """With a compilation cache of this measurement's own."""
    os.environ["XDG_CACHE_HOME"] = os.getcwd()
    return partial(
        subprocess.run, [sys.executable, "-m", "jflaxit", *arguments], check=True, capture_output=True
    )


def again(call):
    call()
    return call


def fit(files, scale):
    return command("fit", files(scale), "--epochs", "1", "--logdir", "run")


def predict(files, scale):
    fit(files, 1)()
    return command("predict", "run", files(scale))


WARPS = [augment.RandomFlip(), augment.RandomShift(2), augment.RandomRotation(10)]
#: Each prepares its input, and returns what is timed.
FEATURES = {
    "train a classifier": lambda n: trainer(n).train,
    "train from a stream": stream,
    "train with augmentation": lambda n: trainer(n, augment=WARPS).train,
    "train in a loop of your own": lambda n: trainer(n, OwnLoop).train,
    "train by calling train_step": lambda n: trainer(n, OwnLoopOfSteps).train,
    "train an autoencoder": lambda n: trainer(n, Autoencoder).train,
    "train a GAN": lambda n: trainer(n, Gan).train,
    "resume a finished run": resume,
    "debug": lambda n: trainer(n).debug,
    "find_lr": lambda n: partial(trainer(1).find_lr, steps=100 * n),
    "evaluate": lambda n: partial(trained(1).evaluate, samples(n)),
    "trainer.predict": lambda n: partial(trained(1).predict, samples(n)[0]),
    "Predictor": lambda n: partial(Predictor(trained(1).logdir).predict, samples(n)[0]),
    "FID": partial(score, FID_score),
    "KID": partial(score, KID_score),
    "sweep": sweep,
    "read an ImageFolder": lambda n: partial(
        lambda path: list(ImageFolder(path, 32).loader_train), folder(n)
    ),
    "read a TextTable": lambda n: partial(TextTable, texts(n)),
    "read a NumericTable": lambda n: partial(NumericTable, numbers(n)),
    "jflaxit run": lambda n: command("run", "fashion-class", "--sample", "--epochs", str(n)),
    "jflaxit run, a second time": lambda n: again(FEATURES["jflaxit run"](n)),
    **{
        f"jflaxit {verb.__name__}, {files.__name__}": partial(verb, files)
        for verb in (fit, predict)
        for files in (folder, texts, numbers)
    },
}


def seconds(prepare, scale):
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        work = prepare(scale)
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def main(words: list[str] = typer.Argument(None)):  # noqa: B008
    seconds(FEATURES["train a classifier"], 1)  # Imports are timed in the commands only.
    print("| Feature | Once, s | Ten times, s |\n|---|--:|--:|")
    for name, prepare in FEATURES.items():
        if not words or any(word in name for word in words):
            print(f"| {name} | {seconds(prepare, 1):.2f} | {seconds(prepare, 10):.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
