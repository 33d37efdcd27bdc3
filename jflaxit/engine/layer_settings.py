"""What a hook sets for the rest of a step: `net.eval()`, `net.module.norm.eval()`, a layer's rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flax import nnx

from jflaxit.model.modes import MODE_FLAGS, set_mode

#: By a layer's path and the name of its attribute.
Settings = dict[tuple[tuple, str], Any]


def _attributes_of(module: nnx.Module) -> Settings:
    layers = nnx.iter_modules(module)
    pairs = ((path, name, value) for path, layer in layers for name, value in vars(layer).items())
    return {(path, name): value for path, name, value in pairs if not name.startswith("_pytree")}


class LayerSettings:
    """Those of one model. Each call runs on a fresh copy of its module, which would not have them."""

    def __init__(self) -> None:
        self._lent: list[tuple[nnx.Module, Settings]] = []
        #: The mode of the whole model, if it was set, and the edits that came later or are not of modes.
        self._mode: bool | None = None
        self._edits: Settings = {}

    def watch(self, module: nnx.Module) -> None:
        self._lent.append((module, _attributes_of(module)))

    def _collect(self) -> None:
        edits = {
            place: value
            for module, seen in self._lent
            for place, value in _attributes_of(module).items()
            if seen.get(place, self) is not value and not nnx.has_data(value)
        }
        self._edits = self._edits | edits
        self._show(edits)

    def _show(self, settings: Settings) -> None:
        """On every copy that a hook may still hold, so that setting it back there is noticed."""
        for module, seen in self._lent if settings else ():
            layers = dict(nnx.iter_modules(module))
            for path, name in (place for place in settings if place[0] in layers):
                # Flax would refuse `setattr` under a hook's own grad or vmap.
                vars(layers[path])[name] = seen[path, name] = settings[path, name]

    def apply(self, module: nnx.Module) -> None:
        self._collect()
        if self._mode is not None:
            set_mode(module, self._mode)
        layers = dict(nnx.iter_modules(module)) if self._edits else {}
        for (path, name), value in self._edits.items():
            if path in layers:
                setattr(layers[path], name, value)

    def _edits_of(self, *, modes: bool) -> Settings:
        self._collect()
        return {place: value for place, value in self._edits.items() if (place[1] in MODE_FLAGS) == modes}

    def set_mode(self, training: bool) -> None:
        self._mode, self._edits = training, self._edits_of(modes=False)
        self._show(
            {place: not training for _, seen in self._lent for place in seen if place[1] in MODE_FLAGS}
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        mode, flags, lent = self._mode, self._edits_of(modes=True), self._lent
        self._lent = []
        self.set_mode(False)
        try:
            yield
        finally:
            self._mode, self._edits, self._lent = mode, self._edits_of(modes=False) | flags, lent
