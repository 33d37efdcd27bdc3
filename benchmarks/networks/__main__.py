"""Alternate epochs of jflaxit and of a bare PyTorch loop with fused Adam, on random data."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import torch

from benchmarks.features import Classifier
from benchmarks.networks import in_flax, in_torch
from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.models import build

RATE, ROUNDS = 2e-4, 7
STEPS = {"table": 2000, "wide": 100, "lenet": 200}


def torch_epoch(net: torch.nn.Module, x: np.ndarray, y: np.ndarray, batch: int) -> Callable[[], None]:
    inputs, labels = torch.from_numpy(x), torch.from_numpy(y)
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
        net.to(memory_format=layout)
    opt = torch.optim.Adam(net.parameters(), RATE, fused=True)

    def epoch() -> None:
        for rows in torch.randperm(len(y)).split(batch):
            opt.zero_grad()
            scores = net(inputs.index_select(0, rows).movedim(-1, 1))
            torch.nn.functional.cross_entropy(scores, labels[rows]).backward()
            opt.step()

    return epoch


def compare(name: str, logdir: str) -> str:
    network, (batch, *shape) = in_flax.NETWORKS[name]
    rng, steps = np.random.default_rng(0), STEPS.get(name, 32)
    size = steps * batch, *shape
    is_text = name in in_flax.TEXTS
    x = rng.integers(in_flax.TOKENS, size=size) if is_text else rng.standard_normal(size, np.float32)
    y = rng.integers(in_flax.CLASSES, size=len(x))
    net = Model(build(network), verbose=False)
    data = DataLoadersFactory.from_datasets((x, y), batch_size=batch)
    opt = Optimizer(net.parameters(), "Adam", lr=RATE)
    trainer = Classifier(logdir, 1, [], net, opt, data, in_flax.CLASSES)
    theirs = in_torch.NETWORKS[name]()
    # PyTorch's recurrent layers have a second bias.
    assert abs(sum(weight.numel() for weight in theirs.parameters()) - net.num_params) <= 8 * 128
    epochs = trainer.train_epoch, torch_epoch(theirs, x, y, batch)

    def milliseconds(epoch: Callable[[], None]) -> float:
        start = time.perf_counter()
        epoch()
        return (time.perf_counter() - start) * 1e3 / steps

    _, *rounds = ([milliseconds(epoch) for epoch in epochs] for _ in range(ROUNDS + 1))
    ours, eager = map(statistics.median, zip(*rounds, strict=True))
    return f"| {name} | {ours:.3g} | {eager:.3g} | {statistics.median(b / a for a, b in rounds):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(in_flax.NETWORKS))
    torch.set_flush_denormal(True)  # As XLA does.
    print(f"| Network, JAX {jax.__version__} | jflaxit, ms a step | PyTorch | Ratio |\n|---|--:|--:|--:|")
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as logdir:
            print(compare(name, logdir), flush=True)


if __name__ == "__main__":
    main()
