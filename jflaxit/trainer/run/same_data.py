"""A run goes on only with data that means to its weights what it meant before."""

from typing import Any

from jflaxit.checkpoint import Snapshot
from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import CheckpointError
from jflaxit.trainer.parts import find

_SPLIT = "samples held out for validation"
# Further epochs may adapt the weights to these. A test or a predictor must have those of the last.
_ADJUSTABLE = ("size", "fixed augmentations")


def descriptions_of(trainer: Any) -> dict[str, dict[str, Any]]:
    factories = find(trainer, DataLoadersFactory).items()
    return {name: data._meaning | {_SPLIT: data._held_out} for name, data in factories}


def require_same_data(trainer: Any, snapshot: Snapshot, source: str, *, will_train: bool) -> None:
    """Other classes or words would mislabel, and another split would validate on trained samples."""
    for name, now in descriptions_of(trainer).items():
        if will_train and f"{name}.dataset_train" in snapshot.state.get("lost", ()):
            continue  # The run has yet to replace it again.
        then = snapshot.state.get("data", {}).get(name, {})
        free = _ADJUSTABLE if will_train else (_SPLIT,)
        known = [key for key in now if key not in free and None not in (now[key], then.get(key))]
        if changed := [key for key in known if now[key] != then[key]]:
            raise CheckpointError(
                f"{source} is from other data than self.{name}, which differs in its {', '.join(changed)}. "
                "Give it the data and options that the run had then, or start anew with overwrite=True. To "
                "predict on new data, use the run's predictor, which keeps its own preprocessing."
            )


def order_of(trainer: Any) -> dict[str, list[Any]]:
    """What decides which samples are in which batch."""
    return {
        name: [data.batch_size, data.nsteps_train, data.shuffle, data.seed]
        for name, data in find(trainer, DataLoadersFactory).items()
    }


def require_same_order(trainer: Any, then: dict[str, list[Any]]) -> None:
    if then != (now := order_of(trainer)):
        raise CheckpointError(
            "The run stopped in the middle of an epoch, when the data's [batch_size, batches, shuffle, "
            f"seed] were {then}. Now they are {now}, so samples would be skipped or repeated. Finish that "
            "epoch with the earlier settings."
        )
