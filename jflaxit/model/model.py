"""`Model`: a Flax module that a trainer can call, train and save."""

import copy as copying
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from jflaxit.devices import DeviceIds, describe_devices, in_place_of, resolve_devices
from jflaxit.distributed import on_host
from jflaxit.errors import ConfigError, HookError, MissingDataError
from jflaxit.logdir import RunFolder
from jflaxit.model.binding import Binding, Copy, plain_attributes
from jflaxit.model.following import move_towards
from jflaxit.model.initialize import Initializer, redraw_kernels
from jflaxit.model.linen import LinenModule
from jflaxit.model.modes import MODE_FLAGS, set_mode
from jflaxit.model.parameters import Parameter, Parameters
from jflaxit.model.weights import check_fit, point_parts, read_weights, write_weights
from jflaxit.positions import checked_positions
from jflaxit.scope import Cell, active_scope, traced_scope


class Model:
    """Wraps a Flax module, which is trained in place.

    Args:
        module: An NNX module, or a Linen module together with `example_input`.
        gpu_ids_abs: The devices, for a trainer that is given none.
        init_method: None keeps the weights; "kaiming", "xavier" or a JAX initializer redraws the kernels.
        show_structure: Print the table of parameters.
        check_point_pos: The epochs after which a checkpoint is written and kept.
        verbose: Print the number of parameters.
        example_input: What a Linen module is initialized with: an array, or a tuple of arguments.
        seed: The seed of that initialization.
    """

    def __init__(
        self,
        module: nnx.Module | linen.Module,
        gpu_ids_abs: DeviceIds = None,
        init_method: str | Initializer | None = None,
        show_structure: bool = False,
        check_point_pos: int | list[int] | None = None,
        verbose: bool = True,
        *,
        example_input: Any = None,
        seed: int = 0,
    ) -> None:
        self.name = type(module).__name__
        self.gpu_ids_abs = gpu_ids_abs
        self.devices = resolve_devices(gpu_ids_abs)
        self.check_point_pos = checked_positions("check_point_pos", check_point_pos)
        self.init_method = init_method
        self.verbose = verbose
        self.training = True
        if isinstance(module, linen.Module):
            if example_input is None:
                raise ConfigError(
                    f"The Linen module {self.name} has no weights until it has seen an input. "
                    "Pass one: Model(module, example_input=jnp.zeros((1, ...)))."
                )
            module = LinenModule(module, example_input, seed)
        if not isinstance(module, nnx.Module):
            raise ConfigError(f"Model takes an instance of a Flax NNX or Linen module, got {module!r}.")
        if init_method is not None:
            redraw_kernels(module, init_method)
        for layer, name, value in plain_attributes(nnx.iter_modules(module)):
            if name in MODE_FLAGS and value is None:
                setattr(layer, name, False)  # Flax's "not chosen yet".
        #: The moving averages that optimizers keep of the parameters, by name.
        self.averages: dict[str, Cell] = {}
        self.is_evaluating = self._was_captured = False
        #: Whether it belongs to a trainer that has no optimizer for it.
        self.is_teacher = False
        self.binding = Binding(module, self.averages)
        if refs := [name for name, cell in self.binding.cells.items() if isinstance(cell.value, jax.Ref)]:
            raise ConfigError(
                f"{refs[0]} of {self.name} is a jax.Ref. Keep state in an nnx.Variable, and convert "
                "variables with nnx.with_vars(module, hijax=False, ref=False)."
            )
        if show_structure:
            print(self.structure())
        elif verbose:
            print(f"{self.name}: {self.num_params:,} parameters")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """The module's own methods and attributes: `net.encode(x)` is a call like `net(x)`."""
        if name.startswith("_") or "binding" not in vars(self):
            raise AttributeError(name)
        module = self.binding.module
        if isinstance(module, LinenModule) and inspect.ismethod(getattr(module.linen, name, None)):
            return partial(self._call, "__call__", method=name)
        attribute = getattr(module, name)
        if inspect.ismethod(attribute) or (isinstance(attribute, nnx.Module) and callable(attribute)):
            return ModelPart(self, name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """An attribute that only the module has is set there, where the forward pass reads it."""
        is_mine = name in vars(self) or "binding" not in vars(self) or hasattr(type(self), name)
        if is_mine or name not in vars(self.binding.module):
            object.__setattr__(self, name, value)
        else:
            setattr(self.binding.module, name, value)

    def __deepcopy__(self, memo: dict) -> Model:
        """A model of its own with the same weights, such as a teacher."""
        module = copying.deepcopy(self.binding.synced_module(), memo)
        twin = Model(module, self.gpu_ids_abs, verbose=False)
        if self.averages and self.uses_averages:
            twin.binding.commit(dict(enumerate(self.values())))
            twin.binding.push()
        twin.name, twin.training, twin.check_point_pos = self.name, self.training, self.check_point_pos
        return twin

    def follow(self, leader: Model, decay: float) -> None:
        """Move each parameter and statistic `1 - decay` of the way to the leader's, also in a step."""
        if leader is self:
            raise ConfigError("A model cannot follow itself. Make the follower with copy.deepcopy(model).")
        move_towards(self.module, leader.module, decay)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if scope := active_scope():
            return scope.call(self, method, args, kwargs)
        self.binding.pull()
        copy = self.copy(self.values(), key=None)
        output = copy.call(method, args, kwargs)
        changes = copy.changes(parameters=False)
        # Under the caller's own jit or grad, new layer state would be a traced value that cannot be kept.
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves([output, changes])):
            self.note_capture()
        else:
            self.binding.commit(changes)
            self.binding.push()
        return output

    def note_capture(self) -> bool:
        """Whether a jit or scan of the caller's own is now taking the weights as constants."""
        is_captured = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
        self._was_captured |= is_captured
        return is_captured

    def _release_captures(self) -> None:
        if self._was_captured:
            jax.clear_caches()
            self._was_captured = False

    @property
    def uses_averages(self) -> bool:
        scope = active_scope()
        is_being_trained = scope is not None and scope.training and not self.is_teacher
        return self.is_evaluating or not (self.training or is_being_trained)

    def values(self) -> list[Any]:
        """What a call runs on now, in the order of the binding's cells."""
        return (
            self.averaged_values() if self.uses_averages else [c.value for c in self.binding.cells.values()]
        )

    def averaged_values(self) -> list[Any]:
        return [self._averaged(name, cell) for name, cell in self.binding.cells.items()]

    def _averaged(self, name: str, cell: Cell) -> Any:
        return self.averages[name].share().astype(cell.value.dtype) if name in self.averages else cell.value

    def copy(self, values: list[Any], key: jax.Array | None) -> Copy:
        return Copy(self.binding.layout, values, key)

    @property
    def module(self) -> nnx.Module:
        """The Flax module, with the current weights."""
        scope = active_scope()
        return scope.lend(self) if scope else self.binding.synced_module()

    def parameters(self, *filters: Any) -> Parameters:
        """All parameters, or those that any filter picks: `"head"`, `"*.bias"`, or an NNX filter."""
        self.binding.pull()
        named = zip(self.binding.cells.items(), self.binding.layout.paths, strict=True)
        every = Parameters([Parameter(self, name, path) for (name, cell), path in named if cell.is_parameter])
        return every.picked_by(filters) if filters else every

    def named_weights(self) -> dict[str, jax.Array]:
        return {member.name: member.cell.share() for member in self.parameters().members}

    @property
    def num_params(self) -> int:
        return sum(weight.size for weight in self.named_weights().values())

    def train(self, mode: bool = True) -> Model:
        """Put every layer in training mode. Inside a hook, that lasts until the step ends."""
        if scope := traced_scope():
            scope.set_mode(self, mode)
        else:
            self.training = mode
            set_mode(self.binding.module, mode)
        return self

    def eval(self) -> Model:
        return self.train(False)

    @contextmanager
    def evaluating(self) -> Iterator[Model]:
        """Eval mode. Afterwards each layer is back in the mode, and has the state, that it had."""
        if scope := traced_scope():
            with scope.evaluating(self):
                yield self
            return
        self.binding.pull()
        plain = plain_attributes(self.binding.layers())
        state = {cell: cell.share() for cell in self.binding.cells.values() if not cell.is_parameter}
        before, loads = (self.training, self.is_evaluating), self.binding.loads
        self._release_captures()
        self.eval()
        # A layer's own `set_view` may keep its mode in a number or a text.
        flags = [
            (a, name, old) for a, name, old in plain if isinstance(old, bool) or getattr(a, name) is not old
        ]
        self.is_evaluating = True
        try:
            yield self
        finally:
            self.training, self.is_evaluating = before
            for layer, name, value in flags:
                if getattr(layer, name) is not value:
                    setattr(layer, name, value)
            self.binding.pull()
            for cell, value in state.items() if self.binding.loads == loads else ():
                cell.value = value
            self.binding.push()
            self._release_captures()

    def structure(self) -> str:
        rows = [(name, str(w.shape), f"{w.size:,}") for name, w in self.named_weights().items()]
        rows = [(self.name, "shape", "parameters"), *rows, ("total", "", f"{self.num_params:,}")]
        names, shapes, counts = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(f"{a:<{names}}  {b:<{shapes}}  {c:>{counts}}" for a, b, c in rows)

    @property
    def configure(self) -> dict[str, Any]:
        return {
            "model_name": self.name,
            "init_method": getattr(self.init_method, "__name__", str(self.init_method)),
            "total_params": self.num_params,
            "devices": describe_devices(self.devices),
        }

    def saved_cells(self) -> dict[str, Cell]:
        """Parameters and layer state. Random streams are left out: a run derives them from its seed."""
        if traced_scope():
            raise HookError("Weights cannot be saved or loaded inside a step. Do it between epochs.")
        self.binding.pull()
        cells = self.binding.cells.items()
        return {name: cell for name, cell in cells if not isinstance(cell.leaf, nnx.RngState)}

    def save_weights(self, weights_path: str | os.PathLike) -> None:
        """Write a safetensors file. Parameters with a moving average are saved as that average."""
        cells = self.saved_cells()
        arrays = {name: self._averaged(name, cell) for name, cell in cells.items()}
        self.binding.push()
        is_shared = any(not getattr(array, "is_fully_addressable", True) for array in arrays.values())
        whole = {name: on_host(array) for name, array in arrays.items()}
        if not is_shared or jax.process_index() == 0:
            write_weights(weights_path, whole)

    def load_weights(self, weights: str | os.PathLike | Mapping[str, Any], strict: bool = True) -> None:
        """Load a file or a dict of arrays, wholly or not at all. `strict=False` allows other names."""
        found = weights if isinstance(weights, Mapping) else read_weights(weights)
        cells = self.saved_cells()
        source = "The dict of weights" if found is weights else str(weights)
        check_fit(source, found, {name: cell.value for name, cell in cells.items()}, strict)
        loaded = {
            name: in_place_of(cell.value, np.array(found[name]))
            for name, cell in cells.items()
            if name in found
        }
        for name, value in loaded.items():
            cells[name].value = value
            if name in self.averages:
                self.averages[name].value = value.astype(self.averages[name].value.dtype)
        self.binding.push_loaded()

    def check_point(self, model_name: str, epoch: int, logdir: str | os.PathLike = "log") -> None:
        folder, parts = RunFolder(logdir), point_parts(model_name, epoch)
        if folder.holds_run and not folder.path(*parts).exists():
            folder.claim(*parts)  # It is the run's own then, which may write that file again.
        self.save_weights(folder.path(*parts))

    def load_point(self, model_name: str, epoch: int, logdir: str | os.PathLike = "log") -> None:
        path = RunFolder(logdir).path(*point_parts(model_name, epoch))
        if not path.exists():
            raise MissingDataError(
                f"There is no {path}. A run writes such files at the epochs of Model(check_point_pos=...). "
                "For a run's last or best weights, use trainer.train(resume=True) or trainer.load_best()."
            )
        self.load_weights(path)


class ModelPart:
    """A method or sublayer of a model's module. Calling it is tracked like calling the model."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.part_name = model, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model._call(self.part_name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self.model.module, self.part_name), name)
