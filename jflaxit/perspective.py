"""The activations of a model's layers, as arrays and as pictures."""

import difflib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jflaxit.errors import ConfigError
from jflaxit.model import Model
from jflaxit.model.taps import layers_of, tap
from jflaxit.monitor import Watcher

_MIN_MAP_SIDE = 64


class FeatureVisualization:
    """Shows what named layers make of one sample. The model runs in eval mode and is left unchanged.

    Args:
        model: A `Model` or an NNX module.
        logdir: Where the TensorBoard events and PNG files go.
    """

    def __init__(self, model: Model | nnx.Module, logdir: str | os.PathLike[str]) -> None:
        self.model = model if isinstance(model, Model) else Model(model, verbose=False)
        self.watcher = Watcher(logdir)
        self.activations: dict[str, np.ndarray] = {}

    @property
    def layers_names(self) -> list[str]:
        """The dotted name of every layer, such as "encoder.layers.0"."""
        return list(layers_of(self.model.module))

    def trace_activation(self, input_tensor: Any, block_names: str | Sequence[str]) -> dict[str, np.ndarray]:
        """The outputs of the layers `block_names` for a batch, or for a tuple of the model's arguments.

        A layer that runs again adds "name#2" and so on. Of an output with several arrays, the first is taken.
        """
        names = list(dict.fromkeys([block_names] if isinstance(block_names, str) else block_names))
        arguments = input_tensor if isinstance(input_tensor, tuple | list) else (input_tensor,)
        outputs: dict[str, list[np.ndarray]] = {name: [] for name in names}

        def record(name: str, args: tuple, output: Any) -> None:
            # A callback, because the layer may be inside the model's own jit, scan or remat.
            for array in jax.tree.leaves(output)[:1]:
                jax.debug.callback(lambda value: outputs[name].append(np.array(value)), array, ordered=True)

        def record_linen(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            output = method(*args, **kwargs)
            if context.method_name == "__call__" and (name := ".".join(context.module.path)) in outputs:
                record(name, args, output)
            return output

        with self.model.evaluating():
            module = self.model.copy(self.model.values(), key=None).module
        module.eval()
        layers = layers_of(module)
        for name in names:
            if name not in layers:
                near = difflib.get_close_matches(str(name), layers, n=20, cutoff=0)
                raise ConfigError(f"The model has no layer {name!r}. The closest of `layers_names`: {near}.")
            tap(layers[name], partial(record, name))
        with linen.intercept_methods(record_linen):
            module(*arguments)
        jax.effects_barrier()

        if idle := [name for name, calls in outputs.items() if not calls]:
            raise ConfigError(f"The forward pass does not call {idle}. Choose layers that it does call.")
        self.activations = {
            name if index == 1 else f"{name}#{index}": output
            for name, calls in outputs.items()
            for index, output in enumerate(calls, 1)
        }
        return self.activations

    def show_feature_trace(
        self,
        input_tensor: Any,
        block_names: str | Sequence[str],
        global_step: int = 0,
        grid_size: tuple[int, int] = (4, 4),
        show_struct: bool = True,
    ) -> dict[str, np.ndarray]:
        """Log a picture `Features/NAME` per layer for the first sample of the batch; return the activations.

        A feature map shows its first channels in a grid of (rows, columns), each from its own minimum (black)
        to its maximum (white). A vector is one strip, and a sequence has a row per position.
        """
        activations = self.trace_activation(input_tensor, block_names)
        if show_struct:
            self.watcher.graph(self.model, self.model.name)
        for name, activation in activations.items():
            maps = _as_maps(activation, limit=int(np.prod(grid_size)))
            self.watcher.image(maps, global_step, f"Features/{name}", grid_size, value_range=(0, 1))
        return activations


def _as_maps(activation: np.ndarray, limit: int) -> np.ndarray:
    """The first sample as at most `limit` grey images in [0, 1], enlarged until single units can be seen."""
    sample = np.atleast_2d(activation.astype(np.float32))[0]
    while sample.ndim > 3:  # A volume is shown by its middle slice.
        sample = sample[len(sample) // 2]
    spatial = sample.ndim == 3 and sample.shape[:2] != (1, 1)
    maps = np.moveaxis(sample[..., :limit], -1, 0) if spatial else sample.reshape(1, -1, sample.shape[-1])
    finite = np.isfinite(maps)
    low = maps.min((1, 2), keepdims=True, where=finite, initial=np.finfo(np.float32).max)
    high = np.maximum(low, maps.max((1, 2), keepdims=True, where=finite, initial=-np.inf))
    maps = (maps - low) / np.where(high > low, high - low, 1)
    down, across = (-(-_MIN_MAP_SIDE // side) for side in maps.shape[1:])
    if spatial:
        down = across = min(down, across)
    return maps.repeat(down, axis=1).repeat(across, axis=2)[..., None]
