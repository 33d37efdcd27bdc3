"""`SupSingleModelTrainer`: one network, trained on (input, ground truth) pairs."""

import os
from abc import abstractmethod
from pathlib import Path
from typing import Any

import jax

from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds
from jflaxit.distributed import on_host
from jflaxit.engine import paired
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.predict.signature import batch_size_for, by_sample, joined, pick
from jflaxit.trainer.base import Metrics, SupTrainer
from jflaxit.trainer.parts import checked_part, is_overridden
from jflaxit.trainer.single.export import Exporter
from jflaxit.trainer.single.given import batches_of


class SupSingleModelTrainer(SupTrainer):
    """The hooks read `self.input`, `self.ground_truth` and `self.output`, which is `self.net(self.input)`."""

    #: Whether `train` ends by writing the file that `Predictor` loads.
    writes_predictor: bool = True

    _setting_names = (*SupTrainer._setting_names, "writes_predictor")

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
        self._exporter = Exporter(self)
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

    def predict_step(self, batch: Any) -> Any:
        """The output for a batch whose targets are placeholders: by default, validation's. It is compiled."""
        if is_overridden(self, "valid_step"):
            self.valid_step(batch)
        else:
            self._forward(batch)
        return self.output

    def predict(self, data: Any) -> Any:
        """The network's outputs in eval mode, as NumPy arrays with a row for each sample, in order.

        Args:
            data: Arrays, a dataset or a loader, with or without targets; or raw inputs, as for `Predictor`.
        """
        forward, outputs = self._exporter.forward, []
        fields = list(forward.fields.values())
        with self._evaluating():
            for batch in batches_of(data, self.datasets, labelled=False, at_least=batch_size_for(fields)):
                arrays = pick(fields, batch, any_size=True)
                self._engine.step(self._keep_output, forward.batch_around(arrays))
                outputs.append(by_sample(jax.tree.map(on_host, self.output), len(arrays[0])))
        return joined(outputs)

    def evaluate(self, data: Any) -> Metrics:
        """The means of `compute_valid` over all samples. Nothing is logged.

        Args:
            data: Arrays, a dataset or a loader with targets, or a folder or table like the dataset's own.
        """
        with self._evaluating():
            return self._report_on(batches_of(data, self.datasets, labelled=True))

    def export(self, path: str | os.PathLike | None = None) -> Path:
        """Write the present weights as the file that `Predictor` loads: at `path`, or else in the logdir."""
        return self._exporter.write(path)

    def load_best(self) -> None:
        super().load_best()
        self._exporter.best_loaded_at = self.step

    def _keep_output(self, batch: Any) -> None:
        self.output = self.predict_step(batch)

    def _report_on(self, loader: Any) -> Metrics:
        return self._evaluate(loader) or {}

    @property
    def _class_names(self) -> list[str] | None:
        return None

    def _finish_logs(self) -> None:
        super()._finish_logs()
        if self.writes_predictor:
            self._exporter.write_or_explain()

    def _forward(self, batch: Any) -> None:
        self.input, self.ground_truth = self.get_data_from_batch(batch, self.device)[:2]
        self.output, self.ground_truth = paired(self.net(self.input), self.ground_truth)
