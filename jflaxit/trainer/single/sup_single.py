"""`SupSingleModelTrainer`: one network, trained on (input, ground truth) pairs."""

import os
from abc import abstractmethod
from typing import Any

import jax

from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.trainer.base import Metrics, SupTrainer
from jflaxit.trainer.parts import checked_part


class SupSingleModelTrainer(SupTrainer):
    """The hooks read `self.input`, `self.ground_truth` and `self.output`, which is `self.net(self.input)`."""

    def __init__(
        self,
        logdir: str | os.PathLike,
        nepochs: int,
        gpu_ids_abs: DeviceIds,
        net: Model,
        opt: Optimizer,
        datasets: DataLoadersFactory,
        **options: Any,
    ) -> None:
        self.net = checked_part("net", net, Model)
        self.opt = checked_part("opt", opt, Optimizer)
        self.datasets = checked_part("datasets", datasets, DataLoadersFactory)
        self.output: Any = None
        super().__init__(nepochs, logdir, gpu_ids_abs, **options)

    @abstractmethod
    def compute_loss(self) -> tuple[jax.Array, Metrics]:
        """The scalar loss of a training batch, and the metrics to log."""

    @abstractmethod
    def compute_valid(self) -> Metrics:
        """The metrics of a validation batch, each a mean over its samples."""

    def train_step(self, batch: Any) -> None:
        self._forward(batch)
        self._train_iteration(self.opt, self.compute_loss, tag="Train")

    def valid_step(self, batch: Any) -> Metrics:
        self._forward(batch)
        return self.compute_valid()

    def _forward(self, batch: Any) -> None:
        self.input, self.ground_truth = self.get_data_from_batch(batch, self.device)[:2]
        self.output = self.net(self.input)
