"""The state of a run at one moment, and that of its models and optimizers in particular."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from jflaxit.devices import in_place_of, is_key
from jflaxit.distributed import is_readable
from jflaxit.model import Model
from jflaxit.model.binding import dotted
from jflaxit.model.weights import check_fit
from jflaxit.optimizer import Optimizer
from jflaxit.scope import Cell

Part = Model | Optimizer
_PLAIN = (bool, int, float, str)
# Of an accelerator's memory, for each snapshot. A run holds two or, during a save, up to four.
_SHARE_OF_MEMORY = 1 / 64


@dataclass
class Snapshot:
    """JAX arrays never change, so a snapshot refers to them instead of copying."""

    arrays: dict[str, Any] = field(default_factory=dict)
    #: All else, in JSON's types.
    state: dict[str, Any] = field(default_factory=dict)


def _cells(parts: Mapping[str, Part]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for name, part in parts.items():
        if isinstance(part, Model):
            cells |= {f"{name}/weights/{key}": cell for key, cell in part.saved_cells().items()}
            cells |= {f"{name}/average/{key}": cell for key, cell in part.averages.items()}
        else:
            cells[f"{name}/state"] = part.state
    return cells


def _named_leaves(name: str, tree: Any) -> dict[str, Any]:
    return {
        "/".join([name, jax.tree_util.keystr(path, simple=True, separator="/")]).rstrip("/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def arrays_of(parts: Mapping[str, Part]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name, cell in _cells(parts).items():
        leaves = _named_leaves(name, cell.share()).items()
        arrays |= {key: jax.random.key_data(leaf) if is_key(leaf) else leaf for key, leaf in leaves}
    return arrays


def _memory_of(device: Any) -> float:
    """In bytes. A CPU reports no limit."""
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)


def off_device_if_large(arrays: dict[str, Any]) -> dict[str, Any]:
    """Once the run has moved on, a snapshot's arrays take memory that its steps may need."""
    local = {name: a for name, a in arrays.items() if isinstance(a, jax.Array) and is_readable(a)}
    devices = {device for array in local.values() for device in array.sharding.addressable_devices}
    limit = min(map(_memory_of, devices), default=math.inf)
    is_large = sum(array.nbytes for array in local.values()) > limit * _SHARE_OF_MEMORY
    return arrays | jax.device_get(local) if is_large else arrays


def load_arrays(parts: Mapping[str, Part], arrays: Mapping[str, Any], source: str) -> None:
    """Give the parts these arrays: all of them or, if any does not fit, none."""
    check_fit(source, arrays, arrays_of(parts))
    for name, cell in _cells(parts).items():
        leaves = _named_leaves(name, cell.value).items()
        loaded = [in_place_of(old, arrays[key]) for key, old in leaves]
        cell.value = jax.tree.unflatten(jax.tree.structure(cell.value), loaded)
    for part in parts.values():
        if isinstance(part, Model):
            part.binding.push_loaded()


def with_present_averages(models: Mapping[str, Model], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that were validated then, for models that have since gained or lost a moving average."""
    arrays = dict(arrays)
    for name, model in models.items():
        for key in model.saved_cells():
            weight, average = f"{name}/weights/{key}", f"{name}/average/{key}"
            if key in model.averages and weight in arrays:
                arrays.setdefault(average, arrays[weight])
            elif average in arrays:
                arrays[weight] = arrays.pop(average)
    return arrays


def settings_of(parts: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    """Where each plain value of the parts lives that code may change in a run: rates, modes, batch sizes."""
    places: dict[str, tuple[Any, str]] = {}
    for name, part in parts.items():
        if isinstance(part, Optimizer):
            places |= {f"{name}/rate": (part.rate, "value"), f"{name}/lr_decay": (part, "lr_decay")}
            places[f"{name}/positions"] = (part, "_positions")
            continue
        if not isinstance(part, Model):
            public = [key for key, value in vars(part).items() if key[0] != "_" and isinstance(value, _PLAIN)]
            places |= {f"{name}/data/{key}": (part, key) for key in public}
            continue
        places[f"{name}/training"] = (part, "training")
        for path, layer in part.binding.layers():
            for key, value in vars(layer).items():
                if isinstance(value, _PLAIN):
                    places[f"{name}/layers/{dotted((*path, key))}"] = (layer, key)
    return places
