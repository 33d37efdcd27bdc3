"""The options of every trainer. Each is a keyword of the constructor, and an attribute."""

from numbers import Real
from typing import Any

from jflaxit.checks import checked_count
from jflaxit.engine import PRECISIONS
from jflaxit.errors import ConfigError
from jflaxit.trainer.run.best import check_monitor

_MAX_SEED = 2**32 - 1


class Settings:
    #: The source of all randomness in steps: dropout and `self.rng()`.
    seed: int = 0
    #: False runs the hooks as plain Python at every step, for breakpoints.
    jit: bool = True
    #: "bfloat16" gives the products of training steps 16-bit operands. All else stays float32.
    precision: str = "float32"
    #: On a CPU, run convolutions and pooling in faster forms than XLA's own.
    fast_cpu: bool = True
    #: Split the weights and the optimizers' state among the devices, instead of copying them to each.
    shard_weights: bool = False
    #: The validation metric that picks the best epoch. By default, the first whose name shows its direction.
    monitor: str | None = None
    #: "min" or "max", where the name of `monitor` does not show which is better.
    monitor_mode: str | None = None
    #: Stop once this many scores in a row have not improved by more than `min_delta`.
    patience: int | None = None
    min_delta: float = 0.0
    #: Seconds between checkpoints, and how many of the newest are kept.
    save_every: float = 60.0
    keep_last: int = 3
    #: Attributes that hold objects to be checkpointed. Numbers, text and arrays that change always are.
    checkpoint_attributes: tuple[str, ...] = ()

    _setting_names: tuple[str, ...]
    nepochs: int

    def apply_settings(self, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name not in self._setting_names:
                raise ConfigError(
                    f"Unknown trainer option {name!r}. Valid: {', '.join(self._setting_names)}."
                )
            setattr(self, name, value)
        self.check_settings()

    def check_settings(self) -> None:
        checked_count("nepochs", self.nepochs, minimum=0)
        if getattr(self, "start_epoch", 1) != 1:
            raise ConfigError(
                "start_epoch would have no effect. train(resume=True) goes on from the logdir's checkpoint."
            )
        if self.precision not in PRECISIONS:
            raise ConfigError(f"precision must be one of {PRECISIONS}, got {self.precision!r}.")
        if self.precision != "float32" and not self.jit:
            raise ConfigError("jit=False runs in float32 only. Leave out precision, or jit=False.")
        checked_count("keep_last", self.keep_last)
        if checked_count("seed", self.seed, minimum=0) > _MAX_SEED:
            raise ConfigError(f"seed must be at most {_MAX_SEED}, got {self.seed}.")
        if self.patience is not None:
            checked_count("patience", self.patience)
        for name in ("min_delta", "save_every"):
            if not (isinstance(value := getattr(self, name), Real) and float(value) >= 0):
                raise ConfigError(f"{name} must be a number of at least 0, got {value!r}.")
        if isinstance(self.checkpoint_attributes, str):
            raise ConfigError(f"checkpoint_attributes must be a tuple, as ({self.checkpoint_attributes!r},).")
        check_monitor(self.monitor, self.monitor_mode)


Settings._setting_names = tuple(name for name in Settings.__annotations__ if name in vars(Settings))
