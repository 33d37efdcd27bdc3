"""`ClassificationTrainer`: a network that scores each of `num_class` classes."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from jflaxit.checks import checked_count
from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds
from jflaxit.engine import Tag
from jflaxit.errors import ConfigError, DataError, HookError
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.predict.predictions import class_scores
from jflaxit.trainer.base import LossHook, Metrics
from jflaxit.trainer.single.class_report import ClassCounts, ClassReport
from jflaxit.trainer.single.class_views import ClassViews
from jflaxit.trainer.single.sup_single import SupSingleModelTrainer


class ClassificationTrainer(SupSingleModelTrainer):
    """The hooks also read `self.labels`: the class ids, of shape (N,)."""

    _stages = SupSingleModelTrainer._stages | {"get_data_from_batch": "_noting_labels"}

    def __init__(
        self,
        logdir: str | os.PathLike,
        nepochs: int,
        gpu_ids_abs: DeviceIds,
        net: Model,
        opt: Optimizer,
        datasets: DataLoadersFactory,
        num_class: int,
        **options: Any,
    ) -> None:
        super().__init__(logdir, nepochs, gpu_ids_abs, net, opt, datasets, **options)
        self.num_class = checked_count("num_class", num_class)
        self.labels: Any = None
        self._views = ClassViews()

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        """`(input, ground_truth, labels)`. An override may return the first two alone."""
        inputs, target = super().get_data_from_batch(batch, device)
        return inputs, target, self._one_per_sample(target)

    def _noting_labels(self, get_data: Callable, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Set and check `self.labels` whoever splits the batch, so that they are never those of another."""
        data = get_data(*args, **kwargs)
        if get_data.__func__ is not self.get_data_from_batch.__wrapped__:  # type: ignore[attr-defined]
            return data  # An override has called super(), and may still change the labels.
        if not isinstance(data, tuple | list) or len(data) not in (2, 3):
            raise HookError("get_data_from_batch must return (input, ground_truth), or those and labels.")
        ids = self._one_per_sample(data[-1])
        self._engine.check(
            # An int would be cast to the labels' type, which may have 8 bits.
            (ids >= 0) & (ids < float(self.num_class)) & (ids == ids // 1),
            ids,
            f"the label {{}} is not a class id. With num_class={self.num_class}, the ids are 0 to "
            f"{self.num_class - 1}. Correct num_class, or map the labels in get_data_from_batch.",
        )
        self.labels = ids.astype("int32")
        return (*data[:2], self.labels)[: len(data)]

    def _one_per_sample(self, target: Any) -> Any:
        shape = getattr(target, "shape", None)
        if shape is not None and (len(shape) == 1 or shape[1:] == (1,)):
            return target.reshape(-1) if target.dtype != bool else target.reshape(-1).astype("int32")
        if shape is not None and shape[1:] == (self.num_class,):
            marked = (target == 1).sum(-1)
            self._engine.check(
                marked <= 1,
                marked,
                "a sample is labelled with {} classes at once, but a ClassificationTrainer reports and "
                "predicts one. For several labels a sample, use SupSingleModelTrainer.",
            )
            return target.argmax(-1)
        raise DataError(
            f"Labels must be numbers of shape (N,) or (N, 1), or weights of shape (N, {self.num_class}), but "
            f"are {'not numeric' if shape is None else f'of shape {shape}'}. Encode them in the dataset, or "
            "use SupSingleModelTrainer for other targets."
        )

    def _forward(self, batch: Any) -> None:
        super()._forward(batch)
        self._check_output()

    def _train_iteration(
        self, opt: Optimizer, compute_loss: LossHook, tag: str = "Train", every: int = 1
    ) -> None:
        if not self._engine.is_in_step:
            self._check_output()
        super()._train_iteration(opt, compute_loss, tag, every)

    def _check_output(self) -> None:
        shape = getattr(self.output, "shape", None)
        if shape is not None and (len(shape) != 2 or shape[1] < self.num_class):
            raise ConfigError(
                f"The network's output has the shape {shape}, but num_class={self.num_class} needs "
                f"(N, {self.num_class}): a score for each class. Change its last layer, or num_class."
            )

    def valid_step(self, batch: Any) -> Metrics:
        metrics = super().valid_step(batch)
        scores = class_scores(self.output, self.num_class, rows=len(self.labels))
        if scores is not None:
            self._engine.emit(Tag("details", "classes"), {"scores": scores, "labels": self.labels})
        return metrics

    def valid_epoch(self) -> Metrics | None:
        self._views.reset(self.num_class)
        return self._evaluate(self.datasets.loader_valid, self._views.observe)

    def test(self) -> ClassReport | None:
        """Log and return the test split's metrics, with each class's precision and recall."""
        if self.datasets.loader_test is None:
            return None
        report = self._report_on(self.datasets.loader_test)
        for name, row in report.classes.items() if self._run.may_log else ():
            self.loger.write(self.step, self.current_epoch, {"class": name, **row}, "Test_classes")
        if self._run.journal.progress and self.net.verbose:
            print(f"Test: {report}")
        return report

    def _report_on(self, loader: Any) -> ClassReport:
        counts = ClassCounts(self.num_class)
        return ClassReport(self._evaluate(loader, counts.observe) or {}, counts, self._class_names)

    @property
    def _class_names(self) -> list[str]:
        given = list(self.datasets.class_names or ())[: self.num_class]
        return [*map(str, given), *map(str, range(len(given), self.num_class))]

    def _watch_epoch(self) -> None:
        super()._watch_epoch()
        if self._views.step is None:  # Otherwise an override of valid_epoch has skipped this epoch.
            self._views.step = self.step
            self._run.occasional.log("classes", partial(self._views.draw, self.watcher, self._class_names))

    def _watch_last_epoch(self) -> None:
        self._views.project(self.watcher, self._class_names)
        self._views.reset(self.num_class)

    @property
    def configure(self) -> dict[str, Any]:
        return super().configure | {"num_class": self.num_class}
