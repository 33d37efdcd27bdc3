"""A hook's edits to layers' flags and numbers, such as `net.module.norm.eval()`, for the rest of a step."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jflaxit.model import Model
from jflaxit.model.binding import plain_attributes
from jflaxit.model.modes import MODE_FLAGS

#: A layer's path, and the name of its attribute.
Place = tuple[tuple, str]


def _settings_of(module: nnx.Module) -> dict[Place, Any]:
    layers = nnx.iter_modules(module)
    return {
        (path, name): value for path, layer in layers for _, name, value in plain_attributes([(path, layer)])
    }


class LayerSettings:
    """Each call runs on a fresh copy of a module, which would not have what was set on another."""

    def __init__(self) -> None:
        self._lent: list[tuple[Model, nnx.Module, dict[Place, Any]]] = []
        #: With the mode that the step had given the whole model at the time.
        self._edits: dict[Model, dict[Place, tuple[Any, bool | None]]] = {}

    def watch(self, model: Model, module: nnx.Module) -> None:
        self._lent.append((model, module, _settings_of(module)))

    def collect(self, modes: Mapping[Model, bool]) -> None:
        for model, module, seen in self._lent:
            for place, value in _settings_of(module).items():
                if seen.get(place) != value:
                    seen[place] = value
                    self._edits.setdefault(model, {})[place] = value, modes.get(model)

    def apply(self, model: Model, module: nnx.Module, mode: bool | None) -> None:
        """A later `train()` or `eval()` of the whole model wins over a layer's mode."""
        layers = dict(nnx.iter_modules(module)) if model in self._edits else {}
        for (path, name), (value, mode_then) in self._edits.get(model, {}).items():
            if path in layers and (mode == mode_then or name not in MODE_FLAGS):
                setattr(layers[path], name, value)
