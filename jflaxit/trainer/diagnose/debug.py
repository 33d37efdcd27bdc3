"""`debug()`: a short trial of every stage, and what it shows."""

import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jflaxit.engine import Emitted
from jflaxit.errors import DivergedError
from jflaxit.trainer.diagnose import probes
from jflaxit.trainer.diagnose.data_checks import check_data
from jflaxit.trainer.diagnose.sandbox import first_batches, sandbox
from jflaxit.trainer.run.journal import FailedCheck

STAGES = ("_record_configs", "train_epoch", "valid_epoch", "_change_lr", "_check_point", "test")
# The first epoch compiles, and the second may learn that a number changes. The third should be settled.
_EPOCHS = 3


class Finding(NamedTuple):
    #: "error", "nan", "gradient", "recompilation", "labels", "scale" or "overlap".
    kind: str
    message: str


@dataclass
class Report:
    """True if nothing was found."""

    findings: list[Finding]
    #: What a stage raised, for its traceback.
    error: Exception | None = None

    def __bool__(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        if not self.findings:
            return f"debug: {', '.join(STAGES)} ran, and nothing was found."
        return "\n".join(f"debug: {kind}: {message}" for kind, message in self.findings)


def debug(trainer: Any, batches: int) -> Report:
    data, found, error = trainer._data, list[tuple[str, str]](), None
    loaders = (data.loader_train, data.loader_valid) if data else None
    try:
        with sandbox(trainer, lambda _, loader: list(first_batches(loader, batches))) as records:
            trainer.nepochs, trainer.patience = trainer.current_epoch + _EPOCHS, None
            try:
                with probes.probing(trainer):
                    trainer.train()
            finally:
                found += _in_steps(trainer, records)
    except Exception as raised:
        error = raised
    if loaders:
        try:
            with sandbox(trainer, lambda _, loader: [None]):
                found += check_data(trainer, *loaders)
        except Exception as raised:
            error = error or raised
    kinds = {kind for kind, _ in found}
    is_explained = ("nan" in kinds and isinstance(error, DivergedError)) or (
        "labels" in kinds and isinstance(error, FailedCheck)
    )
    if error is not None and not is_explained:
        found.insert(0, ("error", _describe(error)))
    return Report([Finding(*finding) for finding in found], error)


def _describe(error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [
        frame for frame in frames if "site-packages" not in frame.filename and "jflaxit" not in frame.filename
    ]
    stage = next((frame.name for frame in frames if frame.name in STAGES), "The run")
    place = f" at {ours[-1].filename}:{ours[-1].lineno}" if ours else ""
    return f"{stage} raised {type(error).__name__}{place}: {error}"


def _in_steps(trainer: Any, records: list[Emitted]) -> Iterator[tuple[str, str]]:
    if origin := probes.first_nan(records):
        yield "nan", origin
    if idle := probes.without_gradient(records):
        yield (
            "gradient",
            (
                f"No gradient reached {probes.listing(idle)}. Use them in the loss, look for a "
                "stop_gradient or dead units on the way, or leave them out with freeze=."
            ),
        )
    for message in probes.unscaled_input(records):
        yield "scale", message
    for cause, times in Counter(trainer._engine.recompiled_for).items():
        if times >= _EPOCHS - 1:
            yield (
                "recompilation",
                (
                    f"The step is compiled again whenever {cause} changes. Keep it a number or an array of a "
                    "fixed shape, and use it only through jax.numpy: jnp.minimum for min, jnp.where for if."
                ),
            )
