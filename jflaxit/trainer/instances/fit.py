"""Train on a user's own image folder or table, with a network and a recipe for each kind."""

import math
import os
import re
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from jflaxit import dataset
from jflaxit.devices import DeviceIds
from jflaxit.errors import ConfigError
from jflaxit.model import Model, Parameters
from jflaxit.models import ConvNet, ResNet18, ResNet50, TableNet, TextNet, build
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics
from jflaxit.trainer.instances.launch import choose_logdir, launch
from jflaxit.trainer.instances.rates import learning_on
from jflaxit.trainer.single import ClassificationTrainer, FineTuneTrainer, SupSingleModelTrainer

BACKBONES = {"resnet18": ResNet18, "resnet50": ResNet50}


class FitClassTrainer(ClassificationTrainer):
    def compute_loss(self) -> tuple[jax.Array, Metrics]:
        targets = optax.smooth_labels(jax.nn.one_hot(self.labels, self.num_class), 0.05)
        return optax.softmax_cross_entropy(self.output, targets).mean(), self.compute_valid()

    def compute_valid(self) -> Metrics:
        entropy = optax.softmax_cross_entropy_with_integer_labels(self.output, self.labels).mean()
        return {"ACC": (self.output.argmax(-1) == self.labels).mean(), "CEP": entropy}


class FitFineTuneTrainer(FitClassTrainer, FineTuneTrainer):
    """The same hooks, on a pretrained backbone."""


class FitRegressionTrainer(SupSingleModelTrainer):
    datasets: dataset.NumericTable

    def compute_loss(self) -> tuple[jax.Array, Metrics]:
        metrics = self.compute_valid()
        scaled = (self.output - self.ground_truth) / self.datasets.target_std
        return (scaled**2).mean(), metrics

    def compute_valid(self) -> Metrics:
        error = self.output - self.ground_truth
        return {"MAE": abs(error).mean(), "MSE": (error**2).mean()}


def adamw(params: Parameters, rate: float, steps: int) -> Optimizer:
    """The rate rises for a tenth of the steps, then falls to 0."""
    schedule = optax.warmup_cosine_decay_schedule(rate / 20, rate, steps // 10, steps + 1)
    return Optimizer(params, "AdamW", lr=learning_on(schedule, rate, steps), weight_decay=0.05)


def epochs_for(data: Any, epochs: int, steps: int) -> int:
    """`epochs`, or on little data up to ten times as many, to make `steps` steps."""
    return min(max(epochs, math.ceil(steps / data.nsteps_train)), 10 * epochs)


def from_scratch(data: Any, logdir: Any, nepochs: int | None, gpus: DeviceIds) -> SupSingleModelTrainer:
    module: nnx.Module
    if isinstance(data, dataset.TextTable):
        module, steps = build(TextNet, data.vocab_size, len(data.class_names or ())), 300
    elif isinstance(data, dataset.NumericTable):
        data.batch_size = 32 if data.nsteps_train < 100 else 128
        scale = data.target_mean or 0.0, data.target_std or 1.0
        module, steps = build(TableNet, data.num_features, data.num_class or 1, *scale), 400
    else:
        module, steps = build(ConvNet, data.num_class, max(data.size)), 300
    net, nepochs = Model(module, gpus), nepochs or epochs_for(data, 10, steps)
    opt = adamw(net.parameters(), 4e-3, nepochs * data.nsteps_train)
    if data.num_class is None:
        return FitRegressionTrainer(logdir, nepochs, gpus, net, opt, data)
    return FitClassTrainer(logdir, nepochs, gpus, net, opt, data, data.num_class)


def fine_tuning(
    module: nnx.Module, data: Any, logdir: Any, nepochs: int | None, gpus: DeviceIds
) -> FitFineTuneTrainer:
    """A third of the epochs train the head alone. Then the two last stages join, at a lower rate."""
    data.batch_size = 32
    # The statistics of other images than ImageNet's would undo much of what the network knows.
    module.eval()
    net, nepochs = Model(module, gpus), nepochs or epochs_for(data, 1, 200)
    frozen, stages = nepochs // 3, net.parameters("layer3", "layer4")
    # Adam's steps do not grow with the weights, and timm's are far larger than a new network's.
    scale = float(np.median([np.std(np.asarray(kernel)) for kernel in stages.picked_by("*.kernel")]))
    head = adamw(net.parameters("fc"), 3e-3, nepochs * data.nsteps_train)
    backbone = adamw(stages, 1.5e-3 * scale, (nepochs - frozen) * data.nsteps_train)
    return FitFineTuneTrainer(
        logdir, nepochs, gpus, net, head, data, data.num_class, opt_backbone=backbone, unfreeze_at=frozen + 1
    )


def start_fit(
    path: str | os.PathLike[str],
    gpus: DeviceIds = None,
    nepochs: int | None = None,
    run_type: str = "train",
    *,
    logdir: str | os.PathLike | None = None,
    pretrained: str | None = None,
    weights: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **data_options: Any,
) -> SupSingleModelTrainer:
    """Train on what `path` holds, and return the trainer.

    Args:
        pretrained: "resnet18" or "resnet50", to fine-tune that network on images.
        weights: A local file of its weights, in place of the download.
        **data_options: The arguments of `open_data`, such as `label`.
    """
    from jflaxit.trainer.instances.fit_data import open_data  # Only now: it imports the table readers.

    if (pretrained or weights) and pretrained not in BACKBONES:
        raise ConfigError(f"pretrained must be one of {list(BACKBONES)}, got {pretrained!r}.")
    data = open_data(path, **data_options, **({"pretrained": True} if pretrained else {}))
    # With a checksum of the whole path, so that a resume never finds the run of another train.csv.
    whole = Path(path).resolve()
    name = re.sub(r"\W+", "_", whole.stem)
    logdir = choose_logdir(logdir, f"fit-{name}-{zlib.crc32(os.fsencode(whole)):08x}", resume)
    if pretrained is None:
        return launch(from_scratch(data, logdir, nepochs, gpus), run_type, resume, overwrite)
    module = BACKBONES[pretrained].pretrained(data.num_class, weights)
    return launch(fine_tuning(module, data, logdir, nepochs, gpus), run_type, resume, overwrite)
