"""The plain values that a run changes on its models, optimizers and data: rates, modes, batch sizes."""

from typing import Any

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.snapshot import settings_of
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.augment import Augmentation, Compose
from jflaxit.trainer.parts import data_parts_of, find, stateful_parts, unwrapped


class PartSettings:
    def __init__(self, trainer: Any, replaced: set[str]) -> None:
        """The parts named in `replaced` are left out: their settings are not for what they have replaced."""
        self._trainer, self._replaced = trainer, replaced
        self._initial = self._values()
        self._changed: set[str] = set()

    def _data(self) -> dict[str, Any]:
        parts: dict[str, Any] = find(self._trainer, DataLoadersFactory) | find(self._trainer, DataLoader)
        for name, (data, part) in data_parts_of(self._trainer).items():
            value = None if name in self._replaced else getattr(data, part)
            if part == "augment":
                steps = enumerate(Compose(value).steps)
                own = ((index, step) for index, step in steps if not isinstance(step, Augmentation))
                parts |= {f"{name}.{index}": step for index, step in own if hasattr(step, "__dict__")}
            else:
                parts |= {name + ".dataset" * depth: each for depth, each in enumerate(unwrapped(value))}
        return {name: part for name, part in parts.items() if name not in self._replaced}

    def _places(self) -> dict[str, tuple[Any, str]]:
        return settings_of({**stateful_parts(self._trainer), **self._data()})

    def _values(self) -> dict[str, Any]:
        return {key: getattr(*place) for key, place in self._places().items()}

    def to_save(self, everything: bool) -> dict[str, list[Any]]:
        """The present and the initial value of each setting that has ever changed, or of all."""
        values = self._values()
        self._changed |= {key for key, value in values.items() if value != self._initial.get(key)}
        kept = values.keys() if everything else self._changed & values.keys()
        return {key: [values[key], self._initial.get(key)] for key in sorted(kept)}

    def load(self, snapshot: Snapshot, lasting: bool) -> None:
        # A factory's settings come first, since they give it new loaders.
        self._set(snapshot, settings_of(find(self._trainer, DataLoadersFactory)))
        self._set(snapshot, self._places())
        if lasting:
            self._changed |= snapshot.state["settings"].keys()

    def _set(self, snapshot: Snapshot, places: dict[str, tuple[Any, str]]) -> None:
        for key, (value, initial) in snapshot.state["settings"].items():
            owner, _, setting = key.rpartition("/")
            is_first_rate = setting == "rate" and owner not in snapshot.state.get("rules", ())
            if is_first_rate and initial and (mine := self._initial.get(key)) not in (None, initial):
                value *= mine / initial  # The program now asks for another rate: keep the decay so far.
            if key in places and getattr(*places[key]) != value:
                setattr(*places[key], value)
