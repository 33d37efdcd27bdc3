"""The state that a run keeps outside arrays of weights: the subclass's attributes, rates, layer modes."""

import json
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.snapshot import settings_of
from jflaxit.checkpoint.values import UnsavableError, decode, encode
from jflaxit.engine.survey import Same, content_of
from jflaxit.errors import CheckpointError, ConfigError
from jflaxit.trainer.parts import stateful_parts

PREFIX = "attributes:"
# Larger data is taken to be constant unless it is replaced or declared, since comparing it costs time.
_COMPARED_BYTES, _COMPARED_ITEMS = 1 << 20, 10_000


def _appearance(value: Any) -> Any:
    """Something that compares equal for as long as the value has not changed."""
    if isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and value.nbytes > _COMPARED_BYTES):
        return Same(value)
    if isinstance(value, list | tuple | dict) and len(value) > _COMPARED_ITEMS:
        return Same(value), len(value)
    if isinstance(value, list | tuple):
        return list(map(_appearance, value))
    if isinstance(value, dict):
        return [(key, _appearance(member)) for key, member in value.items()]
    arrays: list[Any] = []
    return json.dumps(encode(value, arrays)), list(map(content_of, arrays))


class Attributes:
    """Saves what is declared or has changed since the run began. The rest is the constructor's to set."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial = dict(self._appearances())
        self._initial_settings = self._settings()
        self._changed: set[str] = set()
        self._changed_settings: set[str] = set()
        self.save(Snapshot())

    def _appearances(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self._trainer).items():
            try:
                if name not in self._trainer._not_saved:
                    yield name, _appearance(value)
            except (UnsavableError, RecursionError):
                continue

    def _settings(self) -> dict[str, Any]:
        return {key: getattr(*place) for key, place in settings_of(stateful_parts(self._trainer)).items()}

    def save(self, snapshot: Snapshot, everything: bool = False) -> None:
        trainer, arrays = self._trainer, list[Any]()
        now = dict(self._appearances())
        self._changed |= {
            name for name in now if name not in self._initial or now[name] != self._initial[name]
        }
        names = now.keys() if everything else self._changed & now.keys()
        values = {name: encode(getattr(trainer, name), arrays) for name in sorted(names)}
        for name in trainer.checkpoint_attributes:
            try:
                values[name] = encode(getattr(trainer, name), arrays, objects=True)
            except (UnsavableError, AttributeError, RecursionError) as error:
                raise ConfigError(
                    f"checkpoint_attributes names {name!r}, which cannot be saved ({error}). It must exist, "
                    "and hold numbers, text, arrays, containers or objects of those, or have state_dict() "
                    "and load_state_dict()."
                ) from error
        settings = self._settings()
        self._changed_settings |= {k for k, v in settings.items() if v != self._initial_settings.get(k)}
        kept = settings.keys() if everything else self._changed_settings & settings.keys()
        snapshot.state |= {
            "attributes": values,
            "settings": {key: [settings[key], self._initial_settings.get(key)] for key in sorted(kept)},
            "generators": encode([random, np.random], arrays),
        }
        snapshot.arrays |= {f"{PREFIX}{number}": array for number, array in enumerate(arrays)}

    def load(self, snapshot: Snapshot) -> None:
        trainer, state = self._trainer, snapshot.state
        arrays = [array for name, array in snapshot.arrays.items() if name.startswith(PREFIX)]
        for name, encoded in state["attributes"].items():
            try:
                setattr(trainer, name, decode(encoded, arrays, getattr(trainer, name, None)))
            except (AttributeError, TypeError) as error:
                raise CheckpointError(
                    f"The checkpoint holds the state of an object in self.{name}, which this trainer lacks. "
                    "Create it in the constructor."
                ) from error
        decode(state["generators"], arrays, [random, np.random])
        places = settings_of(stateful_parts(trainer))
        for key, (value, initial) in state["settings"].items():
            mine = self._initial_settings.get(key)
            if key.endswith("/rate") and initial and mine is not None and mine != initial:
                value *= mine / initial  # The program now asks for another rate: keep the decay so far.
            if key in places:
                setattr(*places[key], value)
        self._changed |= state["attributes"].keys()
        self._changed_settings |= state["settings"].keys()
