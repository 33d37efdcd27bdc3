"""What the trainer costs around a small step: an MLP with all logging on, against a bare jitted Flax loop.

python benchmarks/overhead.py speed --data DIR     whole runs in fresh processes, interleaved
python benchmarks/overhead.py saving --data DIR    the time that one checkpoint takes from training
python benchmarks/overhead.py memory               resident memory over 200,000 steps
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import optax
import psutil
import typer
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory, FashionMNIST
from jflaxit.trainer import ClassificationTrainer

app = typer.Typer(add_completion=False)
Data = Annotated[Path, typer.Option(help="A folder with Fashion-MNIST.")]
BATCH = 64


def mlp(*sizes: int) -> nnx.Module:
    rngs, layers = nnx.Rngs(0), [lambda x: x.reshape(len(x), -1)]
    for before, after in zip(sizes, sizes[1:], strict=False):  # noqa: RUF007
        layers += [nnx.Linear(before, after, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers[:-1])


def cross_entropy(scores: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels).mean()


class Trainer(ClassificationTrainer):
    def compute_loss(self) -> Any:
        loss = cross_entropy(self.output, self.labels)
        return loss, {"CEP": loss}

    def compute_valid(self) -> Any:
        return {"ACC": (self.output.argmax(-1) == self.labels).mean()}


class PlainLoop(Trainer):
    def train_epoch(self) -> None:
        for batch in self.datasets.loader_train:
            self.step += 1
            self.input, self.ground_truth, self.labels = self.get_data_from_batch(batch, self.device)
            self.output = self.net(self.input)
            self._train_iteration(self.opt, self.compute_loss)


def trainer_for(cls: type, logdir: str, module: nnx.Module, splits: list, epochs: int, **options: Any) -> Any:
    net = Model(module, verbose=False)
    data = DataLoadersFactory.from_datasets(*splits, batch_size=BATCH)
    return cls(logdir, epochs, [], net, Optimizer(net.parameters(), "Adam", lr=1e-3), data, 10, **options)


def fashion(data: Path) -> list[tuple[np.ndarray, ...]]:
    sets = FashionMNIST(data, batch_size=60_000, shuffle=False)
    return [next(iter(loader)) for loader in (sets.loader_train, sets.loader_valid)]


def bare_flax(splits: list, epochs: int, ends: list[float]) -> None:
    """Split once, donated, no sync inside an epoch, and no logging at all."""
    graphdef, params = nnx.split(mlp(1024, 256, 128, 10))
    params, rule = nnx.to_pure_dict(params), optax.adam(1e-3)
    state = rule.init(params)

    def train(params: Any, state: Any, x: jax.Array, y: jax.Array) -> Any:
        grads = jax.grad(lambda p: cross_entropy(nnx.merge(graphdef, p)(x), y))(params)
        updates, state = rule.update(grads, state)
        return optax.apply_updates(params, updates), state

    step = jax.jit(train, donate_argnums=(0, 1))
    correct = jax.jit(lambda params, x, y: (nnx.merge(graphdef, params)(x).argmax(-1) == y).sum())
    (x, y), (valid_x, valid_y) = splits
    for epoch in range(epochs):
        order = np.random.default_rng(epoch).permutation(len(x))
        for start in range(0, len(x), BATCH):
            rows = order[start : start + BATCH]
            params, state = step(params, state, x[rows], y[rows])
        starts = range(0, len(valid_x), BATCH)
        jax.device_get([correct(params, valid_x[i : i + BATCH], valid_y[i : i + BATCH]) for i in starts])
        ends.append(time.perf_counter())


@app.command(hidden=True)
def one(way: str, data: Path, epochs: int) -> None:
    splits, ends = fashion(data), list[float]()
    if way in ("plain loop", "jit=False"):  # Too slow for the whole set.
        splits = [tuple(array[: len(array) // 10] for array in split) for split in splits]
    start = time.perf_counter()
    if way == "bare Flax":
        bare_flax(splits, epochs, ends)
    else:

        class Timed(PlainLoop if way == "plain loop" else Trainer):  # type: ignore[misc]
            def _change_lr(self) -> None:
                ends.append(time.perf_counter())

        with tempfile.TemporaryDirectory() as logdir:
            trainer_for(
                Timed, logdir, mlp(1024, 256, 128, 10), splits, epochs, jit=way != "jit=False"
            ).train()
    steady = len(splits[0][0]) * (epochs - 1) / (ends[-1] - ends[0])
    print(json.dumps([steady, len(splits[0][0]) * epochs / (time.perf_counter() - start)]))


@app.command()
def speed(data: Data, epochs: int = 10, rounds: int = 3, slow_ways: bool = True) -> None:
    results: dict[str, list] = {}
    ways = ["bare Flax", "jflaxit"] * rounds + ["plain loop", "jit=False"] * slow_ways
    for way in ways:
        command = [sys.executable, __file__, "one", way, str(data), str(epochs if way in ways[:2] else 3)]
        results.setdefault(way, []).append(json.loads(subprocess.check_output(command)))
    medians = {
        way: [statistics.median(column) for column in zip(*runs, strict=True)]
        for way, runs in results.items()
    }
    print(
        f"jax {jax.__version__}, samples/s: after the first epoch | the whole run, with compiling and saving"
    )
    for way, rates in medians.items():
        cells = (
            f"{rate:9,.0f} ({rate / bare:.2f}x)"
            for rate, bare in zip(rates, medians["bare Flax"], strict=True)
        )
        print(f"{way:11}", " | ".join(cells))


@app.command()
def saving(data: Data) -> None:
    """All the CPU time of a save is counted, though it runs in the background."""
    splits = [tuple(array[:256] for array in split) for split in fashion(data)]
    for sizes in [(1024, 256, 128, 10), (1024, 4096, 4096, 10)]:
        with tempfile.TemporaryDirectory() as logdir:
            trainer, seconds = trainer_for(Trainer, logdir, mlp(*sizes), splits, 1), []
            trainer.train()
            run = trainer._run
            for _ in range(5):
                start = time.process_time()
                run.saving.note(run.state.capture())
                run.saving.save(trainer.keep_last, lambda: None)
                run.saving.store.wait()
                seconds.append(time.process_time() - start)
        cost = statistics.median(seconds)
        print(
            f"{trainer.net.num_params:>11,} parameters: {cost:.3f} CPU seconds, {cost / 60:.2%} of a minute"
        )


@app.command()
def memory() -> None:
    class Measured(Trainer):
        def _change_lr(self) -> None:
            if self.step % 20_000 == 0:
                print(f"step {self.step:>7,}: {psutil.Process().memory_info().rss / 2**20:.1f} MiB")

    rng = np.random.default_rng(0)
    split = rng.normal(size=(BATCH * 1000, 16)).astype(np.float32), rng.integers(10, size=BATCH * 1000)
    with tempfile.TemporaryDirectory() as logdir:
        trainer_for(Measured, logdir, mlp(16, 32, 10), [split, split], 200, save_every=2).train()


if __name__ == "__main__":
    app()
