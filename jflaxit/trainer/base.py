"""`SupTrainer`: the epoch loop, whose every stage a subclass may override."""

import copy
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jflaxit.checks import checked_count
from jflaxit.dataset import DataLoadersFactory
from jflaxit.devices import DeviceIds, describe_devices, resolve_devices
from jflaxit.distributed import launched_processes
from jflaxit.engine import Engine
from jflaxit.errors import ConfigError, HookError
from jflaxit.language import is_dict
from jflaxit.monitor import Loger, Performance, Watcher
from jflaxit.optimizer import Optimizer
from jflaxit.parallel.member import join_sweep, swept_hparams
from jflaxit.positions import fires_at
from jflaxit.trainer import diagnose
from jflaxit.trainer.parts import find, is_overridden, models_of
from jflaxit.trainer.previews import images_in, log_histograms
from jflaxit.trainer.run import Run
from jflaxit.trainer.run.best import Best, direction_of
from jflaxit.trainer.run.evaluation import Observer, evaluate
from jflaxit.trainer.stages import Stages, overridable

#: By tag and key, one value for each epoch.
History = dict[str, dict[str, list[float]]]
Metrics = Mapping[str, Any]
LossHook = Callable[[], tuple[jax.Array, Metrics]]


class SupTrainer(Stages):
    """The base of all trainers. A new template overrides `train_step`, and `valid_step` if it validates.

    Models, optimizers and datasets on any attribute are logged and checkpointed. Further keyword arguments
    are the attributes of `Settings`.
    """

    _outside_only = ("watcher", "loger")
    _not_saved = frozenset(
        {"step", "current_epoch", "nepochs", "logdir", "_awaited", *Stages._setting_names}
        | {"input", "ground_truth", "output", "fake", "labels"}
    )

    def __init__(
        self, nepochs: int, logdir: str | os.PathLike, gpu_ids_abs: DeviceIds = None, **options: Any
    ) -> None:
        cls = type(self)
        if cls.train_step is SupTrainer.train_step and cls.train_epoch is SupTrainer.train_epoch:
            raise TypeError(f"{cls.__name__} must override train_step(self, batch) or train_epoch(self).")
        self.nepochs, self.logdir, self.gpu_ids_abs = nepochs, logdir, gpu_ids_abs
        self.apply_settings(options)
        self.step = self.current_epoch = 0
        self.input: Any = None
        self.ground_truth: Any = None
        self._build_machinery()
        self._watch_devices()

    def _watch_devices(self) -> None:
        self.performance = Performance([d for d in self.devices if d.process_index == jax.process_index()])

    def _build_machinery(self) -> None:
        self._engine = Engine(self, self._choose_devices)
        self._run = Run(self)
        self.watcher: Watcher = self._run.folder.watcher
        self.loger: Loger = self._run.folder.loger

    def train(self, resume: bool = False, overwrite: bool = False) -> History:
        """Train until `nepochs` are done, and return each epoch's metrics.

        Args:
            resume: Go on from the newest checkpoint in the logdir, or start if there is none.
            overwrite: Replace the run that is in the logdir.
        """
        self.check_settings()
        resume = (join_sweep(self) and not overwrite) or resume
        with self._run.session(resume, overwrite):
            self._announce()
            while self._run.begin_epoch():
                self._record_configs()
                self.train_epoch()
                self.valid_epoch()
                self._run.note_results()
                self._change_lr()
                self._check_point()
                self._run.end_epoch()
            self._run.save()
            self.test()
            self._finish_logs()
        return copy.deepcopy(self._run.state.history)

    def dist_train(self, resume: bool = False, overwrite: bool = False) -> History:
        """`train` on every device of every process that `jflaxit.distributed.initialize` has joined."""
        if jax.process_count() < launched_processes():
            raise ConfigError(
                f"This is one of {launched_processes()} processes, but it has not joined the others. Call "
                "jflaxit.distributed.initialize() first in the program, before any network is made."
            )
        if jax.process_count() > 1 or self.gpu_ids_abs is None:
            self.gpu_ids_abs = "all"
            self._watch_devices()
        return self.train(resume, overwrite)

    def train_epoch(self) -> None:
        """Run `train_step` on each batch of the training split."""
        self._run.train_on(self.train_step, self._required_data)

    def train_step(self, batch: Any) -> None:
        """One step: run the networks, then call `_train_iteration` for each optimizer. It is compiled."""
        raise NotImplementedError(f"{type(self).__name__} does not override train_step(self, batch).")

    def valid_epoch(self) -> Metrics | None:
        """Log and return the means of `valid_step` over the validation split."""
        return self._evaluate(self._data and self._data.loader_valid)

    def valid_step(self, batch: Any) -> Metrics | None:
        """The metrics of one batch, each a mean over its samples. It is compiled."""
        return None

    def test(self) -> Metrics | None:
        """Log and return the means of `valid_step` over the test split."""
        return self._evaluate(self._data and self._data.loader_test)

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        """Split a batch into `(input, ground_truth)`. Its arrays are on the devices already."""
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            found = f"a dict with the keys {list(batch)}" if is_dict(batch) else "one array"
            raise HookError(
                f"A batch should be (input, ground_truth), but is {found}. Override "
                "get_data_from_batch(self, batch, device) to return those two."
            )
        return batch[0], batch[1]

    def _train_iteration(
        self, opt: Optimizer, compute_loss: LossHook, tag: str = "Train", every: int = 1
    ) -> None:
        """At each `every`-th step, update `opt`'s parameters by a hook's loss and log its metrics."""
        if not isinstance(opt, Optimizer) or not callable(compute_loss):
            raise HookError(
                "_train_iteration takes an Optimizer and the hook itself, uncalled: "
                "self._train_iteration(self.opt, self.compute_loss)."
            )
        if not self._engine.is_in_step:
            self._run.before_own_step()
        self._engine.iterate(opt, compute_loss, tag, every)

    def rng(self) -> jax.Array:
        """A fresh random key. It depends only on the seed, the step and the number of keys before it."""
        return self._engine.next_key()

    def _record_configs(self) -> None:
        """Before each epoch, log each part's configuration if it has changed."""
        configs = self._configs()
        if not self.step:
            self.watcher.hparams(swept_hparams(self) or configs)
            for name, model in models_of(self).items():
                self.watcher.graph(model, name)
        for name, config in (configs | {"performance": self.performance.configure}).items():
            self.loger.regist_config(name, config, self.step, self.current_epoch)

    def _configs(self) -> dict[str, dict[str, Any]]:
        parts: dict[str, Any] = {**models_of(self), **find(self, Optimizer), **find(self, DataLoadersFactory)}
        return {name: part.configure for name, part in (parts | {"trainer": self}).items()}

    def _change_lr(self) -> None:
        """After each epoch, apply the decays and resets that are due."""
        for opt in find(self, Optimizer).values():
            opt.reach("epoch", self.current_epoch)

    def _check_point(self) -> None:
        """After each epoch, keep its weights and checkpoint if a model's `check_point_pos` says so."""
        for name, model in models_of(self).items():
            if fires_at(model.check_point_pos, self.current_epoch):
                self._run.pin(name, model)

    def debug(self, batches: int = 3) -> diagnose.Report:
        """Try every stage on a few batches, and print and return what is wrong. Nothing is changed."""
        report = diagnose.debug(self, checked_count("batches", batches))
        print(report)
        return report

    def find_lr(
        self, opt: Optimizer | None = None, start: float = 1e-6, end: float = 10.0, steps: int = 100
    ) -> diagnose.RateCurve:
        """Train for `steps` updates at a rate that rises from `start` to `end`, then undo that."""
        return diagnose.find_lr(self, opt, start, end, steps)

    def load_best(self) -> None:
        """Give the models the weights of the best epoch of the run in the logdir."""
        self._run.load_best()

    @overridable
    def history(self) -> History:
        """By tag and key, one value for each epoch so far."""
        return self._run.state.history

    @overridable
    def best(self) -> Best:
        """The best epoch so far: its `metric`, `score` and `epoch`."""
        return self._run.state.best

    @property
    def configure(self) -> dict[str, Any]:
        return {"trainer_name": type(self).__name__, "seed": self.seed}

    @property
    def devices(self) -> list[Any]:
        return self._engine.devices

    @overridable
    def device(self) -> Any:
        return self.devices[0]

    def _choose_devices(self) -> list[Any]:
        """Those of `gpu_ids_abs` or, if that is None, of the first model that was given any."""
        chosen = [self.gpu_ids_abs, *(model.gpu_ids_abs for model in models_of(self).values())]
        return resolve_devices(next((ids for ids in chosen if ids is not None), None))

    @property
    def _data(self) -> DataLoadersFactory | None:
        found = find(self, DataLoadersFactory)
        return found.get("datasets") or next(iter(found.values()), None)

    @property
    def _required_data(self) -> DataLoadersFactory:
        if self._data is None:
            raise ConfigError(
                "The trainer has no data. Give it a DataLoadersFactory as self.datasets, such as "
                "DataLoadersFactory.from_datasets((inputs, targets))."
            )
        return self._data

    def _announce(self) -> None:
        resumed = f", from step {self.step}" if self.step else ""
        if self._run.journal.progress and any(model.verbose for model in models_of(self).values()):
            print(
                f"{type(self).__name__} on {describe_devices(self.devices)}{resumed}; logs in {self.logdir}"
            )

    def _evaluate(self, loader: Any, observer: Observer | None = None) -> Metrics | None:
        if loader is None or type(self).valid_step is SupTrainer.valid_step:
            return None
        between = self._run.stop_if_nothing_is_lost
        return evaluate(self._engine, self._report_valid_step, loader, between, observer)

    def _report_valid_step(self, batch: Any) -> None:
        hook_name = "compute_valid" if hasattr(self, "compute_valid") else "valid_step"
        self._engine.report(hook_name, self.valid_step(batch))

    def _watch_images(self, tag: str, grid_size: tuple[int, int] = (3, 3), **options: Any) -> None:
        """Show those of the latest `input`, `output`, `fake` and `ground_truth` that are images."""
        for name in ("input", "output", "fake", "ground_truth"):
            if (images := images_in(getattr(self, name, None))) is not None:
                self.watcher.image(images, self.step, f"{tag}/{name}", grid_size, **options)

    def _watch_epoch(self) -> None:
        """Log the pictures of an epoch. The models are in eval mode."""
        log_histograms(self)

    def _watch_last_epoch(self) -> None:
        """Log what is shown of the last epoch alone."""

    def _finish_logs(self) -> None:
        with self._evaluating():
            self._watch_end()
        last = {
            f"{tag}/{key}": curve[-1]
            for tag, keys in self._run.state.history.items()
            for key, curve in keys.items()
        }
        if not swept_hparams(self):
            self.watcher.hparams(self._configs(), last)

    def _watch_end(self) -> None:
        """Log what is shown once for the whole run."""

    @property
    def _can_validate(self) -> bool:
        has_split = self._data is not None and self._data.loader_valid is not None
        return has_split or is_overridden(self, "valid_epoch")

    def _default_monitor(self, metrics: Metrics) -> str | None:
        return next(filter(direction_of, metrics), None)

    def _is_logged_every_epoch(self, metric: str) -> bool:
        return True


def first_of(batch: Any) -> Any:
    """The samples of a batch whose labels, if it has any, are not needed."""
    if is_dict(batch):
        raise HookError(
            f"The batch is a dict with the keys {list(batch)}. Override get_data_from_batch(self, batch, "
            "device) to return (input, ground_truth) from it."
        )
    return batch[0] if isinstance(batch, tuple | list) else batch
