"""Sweep the width and the rate of the Fashion-MNIST classifier."""

import os
from functools import partial
from typing import Any

import optax

from jflaxit.dataset import FashionMNIST
from jflaxit.model import Model
from jflaxit.models import build
from jflaxit.optimizer import Optimizer
from jflaxit.parallel import SupParallelTrainer
from jflaxit.trainer.instances.fashion_classification import FashionClassTrainer, FashionNet
from jflaxit.trainer.instances.launch import choose_logdir

GRID: list[dict[str, Any]] = [
    {"task_id": 1, "width": 8, "lr": 1e-3},
    {"task_id": 1, "width": 16, "lr": 1e-3},
    {"task_id": 2, "width": 8, "lr": 1e-2},
    {"task_id": 2, "width": 16, "lr": 1e-2},
]


def build_task_trainer(params: dict[str, Any], data: str | os.PathLike) -> FashionClassTrainer:
    nepochs, gpus = params["nepochs"], params["gpu_ids_abs"]
    datasets = FashionMNIST(data, batch_size=64, size=28, sample=params["sample"], valid_size=0.1)
    net = Model(build(FashionNet, params["width"]), gpus)
    rate = optax.cosine_decay_schedule(params["lr"], nepochs * len(datasets.loader_train), alpha=0.01)
    opt = Optimizer(net.parameters(), "AdamW", lr=rate, weight_decay=0.1)
    return FashionClassTrainer(params["logdir"], nepochs, gpus, net, opt, datasets, 10, patience=3)


def start_fashionClassParallelTrainer(
    nepochs: int = 5,
    *,
    logdir: str | os.PathLike | None = None,
    data: str | os.PathLike = "datasets/fashion_data",
    sample: bool = False,
    resume: bool = False,
    overwrite: bool = False,
) -> SupParallelTrainer:
    """Train two widths at two rates, two runs at a time, and return the sweep."""
    FashionMNIST(data, sample=sample)  # Fetch and check the files once, not in every run.
    runs = [params | {"nepochs": nepochs, "sample": sample} for params in GRID]
    logdir = choose_logdir(logdir, "fashion-sweep", resume)
    sweep = SupParallelTrainer(runs, partial(build_task_trainer, data=data), logdir=logdir)
    best = max(sweep.train(resume=resume, overwrite=overwrite), key=lambda row: row["Best/ACC"])
    print(f"Best: {best['logdir']}, with ACC {best['Best/ACC']:.4g}")
    return sweep


if __name__ == "__main__":
    start_fashionClassParallelTrainer()
