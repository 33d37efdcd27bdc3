"""The state that a run keeps outside arrays of weights: above all, the subclass's attributes."""

import inspect
import json
import random
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

from jflaxit.checkpoint import Snapshot
from jflaxit.checkpoint.values import UnsavableError, attributes_of, decode, encode, is_own_variable
from jflaxit.dataset import DataLoader
from jflaxit.engine import Same, content_of, is_ours, is_users_object
from jflaxit.errors import CheckpointError, ConfigError
from jflaxit.language import is_dict
from jflaxit.trainer.parts import data_parts_of
from jflaxit.trainer.run.part_settings import PartSettings

PREFIX = "attributes:"
# Larger data is compared by a checksum, and is copied only once that has changed.
_COMPARED_BYTES, _COMPARED_ITEMS = 1 << 20, 10_000
_MUTABLE = (dict, list, set, deque, np.ndarray, partial, np.random.Generator, random.Random)
_FOR_TRAINING = (".dataset_train", ".loader_train", ".augment", ".collate_fn")
_FOR_VALIDATION = (".dataset_valid", ".loader_valid")


def _holds_large_data(appearance: Any) -> bool:
    if isinstance(appearance, Same):
        return not isinstance(appearance.value, jax.Array)
    return isinstance(appearance, list | tuple) and any(map(_holds_large_data, appearance))


def _is_iterator(value: Any) -> bool:
    """Such as `itertools.cycle(loader)`, which moves on unseen. One of the user's own class is saved."""
    return isinstance(value, Iterator) and not hasattr(value, "__dict__")


class Attributes:
    """Saves what is declared or has changed since the run began. The rest is the constructor's to set."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._initial = dict(self._appearances())
        self._initial_unsavable = self._unsavable(self._initial)
        #: What has changed and cannot be saved.
        self._lost: set[str] = set()
        #: The part of that which differs from the constructor's now, and which training or validation reads.
        self._needed: set[str] = set()
        #: After a resume, what has to be set again before the next step.
        self._owed: set[str] = set()
        trainer._awaited = self._owed
        self._assignments_at_load: dict[str, object] = {}
        self._settings = PartSettings(trainer, self._lost)
        self._changed: set[str] = set()

    def _is_users(self, value: Any) -> bool:
        return isinstance(value, nnx.Pytree) or is_users_object(value, self._trainer)

    def _appearance(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """Something that compares equal for as long as the value has not changed."""
        if is_own_variable(value):
            value = value.get_raw_value()
        if isinstance(value, nnx.State):
            value = value.raw_mapping
        if isinstance(value, jax.Array):
            return Same(value)
        if isinstance(value, np.ndarray) and value.nbytes > _COMPARED_BYTES:
            is_in_memory = value.flags.writeable and not isinstance(value, np.memmap)
            return [Same(value), content_of(value) if is_in_memory else None]
        if id(value) in within:
            return None
        if isinstance(value, partial):
            within, value = (*within, id(value)), (value.args, value.keywords)
        is_container = isinstance(value, list | tuple) or is_dict(value)
        if not is_container and self._is_users(value):
            within, value, is_container = (*within, id(value)), attributes_of(value), True
        if is_container:
            if len(value) > _COMPARED_ITEMS:
                return [Same(value), hash(tuple(map(id, value.values() if is_dict(value) else value)))]
            members = value.items() if is_dict(value) else enumerate(value)
            return [(key, self._appearance(member, (*within, id(value)))) for key, member in members]
        arrays: list[Any] = []
        with suppress(UnsavableError):
            return json.dumps(encode(value, arrays)), list(map(content_of, arrays))
        return None

    def _is_mutable_data(self, value: Any) -> bool:
        is_code = isinstance(value, type) or hasattr(type(value), "__get__")
        return isinstance(value, _MUTABLE) or (not is_code and self._is_users(value))

    def _of_its_classes(self) -> dict[str, Any]:
        """What the user's class bodies have set, and a run can change in place."""
        own = (cls for cls in type(self._trainer).__mro__ if not cls.__module__.startswith("jflaxit."))
        names = (name for cls in own for name in vars(cls) if name[:2] != "__")
        values = {name: inspect.getattr_static(self._trainer, name) for name in names}
        return {name: value for name, value in values.items() if self._is_mutable_data(value)}

    def _appearances(self) -> Iterator[tuple[str, Any]]:
        for name, value in (self._of_its_classes() | vars(self._trainer)).items():
            if name not in self._trainer._not_saved:
                yield name, self._appearance(value)

    def _unsavable(self, appearances: dict[str, Any]) -> dict[str, Any]:
        """By name: the parts of the data, and each attribute of a kind that no checkpoint holds."""
        values = {name: getattr(self._trainer, name) for name, seen in appearances.items() if seen is None}
        found = {
            k: value for k, value in values.items() if isinstance(value, DataLoader) or not is_ours(value)
        }
        for name, (data, part) in data_parts_of(self._trainer).items():
            # Any setting gives the factory new loaders, so only an assigned one counts.
            value = getattr(data, part)
            found[name] = None if value is data._own_loaders.get(part) else value
        return found

    def _replaced(self, now: dict[str, Any]) -> set[str]:
        initial = self._initial_unsavable
        return {name for name, value in self._unsavable(now).items() if initial.get(name, self) is not value}

    def _assignments(self) -> dict[str, object]:
        places = data_parts_of(self._trainer).items()
        return {name: data._assignments.get(part, data) for name, (data, part) in places}

    def require_replacements(self, validating: bool) -> None:
        """Before a step: a resumed run must not use what it had replaced."""
        due = {name for name in self._owed if name.endswith(_FOR_VALIDATION) == validating}
        if not due:
            return
        now, at_load = dict(self._appearances()), self._assignments_at_load
        self._owed -= self._replaced(now) | {name for name in now if now[name] != self._initial.get(name)}
        self._owed -= {name for name, token in self._assignments().items() if token is not at_load.get(name)}
        if missing := sorted(due & self._owed):
            raise CheckpointError(
                f"The run had replaced self.{', self.'.join(missing)}, which training reads and a "
                "checkpoint cannot hold. Leave the constructor as it was, and make that change again at the "
                "start of train_epoch, such as under `if self.current_epoch >= 5:`."
            )

    def _encoded(self, everything: bool, arrays: list[Any]) -> dict[str, Any]:
        trainer, now = self._trainer, dict(self._appearances())
        self._changed |= {
            name for name in now if name not in self._initial or now[name] != self._initial[name]
        }
        values = {}
        for name in sorted(now.keys() if everything else self._changed & now.keys()):
            is_large = _holds_large_data(now[name])
            with suppress(UnsavableError, RecursionError):
                if name in self._changed or not is_large:
                    values[name] = encode(getattr(trainer, name), arrays, self._is_users)
        failed = {name for name in self._changed if now.get(name) is not None} - values.keys()
        iterators = {name for name in now if trainer.step and _is_iterator(getattr(trainer, name))}
        unsaved = (self._replaced(now) | failed | iterators) - {*trainer.checkpoint_attributes}
        self._lost |= unsaved
        read = trainer._engine.read_in_training
        self._needed = {
            name for name in unsaved if name in read or name.endswith(_FOR_TRAINING + _FOR_VALIDATION)
        }
        for name in trainer.checkpoint_attributes:
            try:
                value = getattr(trainer, name)
                values[name] = encode(
                    value, arrays, lambda each: self._is_users(each) or hasattr(each, "state_dict")
                )
            except (UnsavableError, AttributeError, RecursionError) as error:
                raise ConfigError(
                    f"checkpoint_attributes names {name!r}, which cannot be saved ({error}). It must exist, "
                    "and hold numbers, text, arrays, containers or objects of those, or have state_dict() "
                    "and load_state_dict()."
                ) from error
        return values

    def save(self, snapshot: Snapshot, everything: bool = False) -> None:
        arrays: list[Any] = []
        snapshot.state |= {
            "attributes": self._encoded(everything, arrays),
            "lost": sorted(self._lost),
            "needed": sorted(self._needed | self._owed),
            "settings": self._settings.to_save(everything),
            "generators": encode([random, np.random], arrays),
        }
        snapshot.arrays |= {f"{PREFIX}{number}": array for number, array in enumerate(arrays)}

    def load(self, snapshot: Snapshot, lasting: bool = True) -> None:
        """With `lasting`, what is loaded counts as changed, and so is in every later checkpoint."""
        trainer, state = self._trainer, snapshot.state
        arrays = [array for name, array in snapshot.arrays.items() if name.startswith(PREFIX)]
        for name, encoded in state["attributes"].items():
            try:
                value = decode(encoded, arrays, getattr(trainer, name, None))
                if not hasattr(trainer, name) or getattr(trainer, name) is not value:
                    setattr(trainer, name, value)
            except (AttributeError, TypeError) as error:
                raise CheckpointError(
                    f"The checkpoint holds the state of an object in self.{name}, which this trainer lacks. "
                    "Create it in the constructor."
                ) from error
        decode(state["generators"], arrays, [random, np.random])
        self._settings.load(snapshot, lasting)
        if lost := sorted({*state.get("lost", ())} - self._lost):
            self._lost.update(lost)
            self._assignments_at_load = self._assignments()
            self._owed.update({*lost} & {*state.get("needed", ())})
            warnings.warn(
                f"The run had changed self.{', self.'.join(lost)}, which a checkpoint cannot hold, so that "
                "is as your constructor left it. Keep such state in numbers, arrays and containers, or set "
                "it from self.current_epoch at the start of train_epoch.",
                stacklevel=2,
            )
        if lasting:
            self._changed |= state["attributes"].keys()

    def revert_to(self, start: Snapshot, later: Snapshot) -> None:
        """Undo the changes that first happened after `later`, which therefore says nothing about them."""
        unchanged = {
            part: {key: value for key, value in start.state[part].items() if key not in later.state[part]}
            for part in ("attributes", "settings")
        }
        self.load(Snapshot(start.arrays, start.state | unchanged), lasting=False)
