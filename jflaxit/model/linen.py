"""A Linen module behind the NNX interface, with working `train()` and `eval()`."""

import dataclasses
import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from typing import Any

import jax
from flax import linen, nnx
from flax.errors import ModifyScopeVariableError

# The arguments by which Linen modules are told their mode, and the value each has in training.
_MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


class _Layer(nnx.Module):
    """One level of Linen's nested variables, so that names read `Dense_0.kernel`."""


class LinenModule(nnx.Module):
    def __init__(self, module: linen.Module, example_input: Any, seed: int) -> None:
        self.linen = nnx.static(module)
        self.deterministic = False
        self.rngs = nnx.Rngs(seed)
        args = example_input if isinstance(example_input, tuple) else (example_input,)
        variables = module.init(jax.random.key(seed), *args, **self._mode("__call__", args))
        located = []
        for collection, tree in variables.items():
            if collection != "intermediates":
                located += _attach(self, collection, (), linen.unbox(tree))
        self.located = nnx.static(tuple(located))

    def _mode(self, method: str, args: tuple) -> dict[str, Any]:
        unfilled = list(inspect.signature(getattr(type(self.linen), method)).parameters)[1 + len(args) :]
        unset = [name for name in unfilled if vars(self.linen).get(name) is None]
        return {k: v != self.deterministic for k, v in _MODE_ARGUMENTS.items() if k in unset}

    def _mode_fields(self) -> dict[str, Any]:
        """All follow the mode but one that was set to evaluation against its default, as for a backbone."""
        defaults = {field.name: field.default for field in dataclasses.fields(self.linen)}
        return {
            name: training != self.deterministic
            for name, training in _MODE_ARGUMENTS.items()
            if isinstance(value := vars(self.linen).get(name), bool)
            and value in (training, defaults.get(name))
        }

    def __call__(self, *args: Any, method: str = "__call__", **kwargs: Any) -> Any:
        variables: dict[str, Any] = {}
        for collection, path in self.located:
            level = variables.setdefault(collection, {})
            for name in path[:-1]:
                level = level.setdefault(name, {})
            level[path[-1]] = self._variable(path).get_value()
        # Linen takes any stream that it is not given, such as "dropout", from "params".
        rngs = {"params": self.rngs(), "dropout": self.rngs()}
        module = self.linen.clone(**self._mode_fields())
        arguments = self._mode(method, args) | kwargs
        *attempts, last = self._mutable_in_turn(variables.keys() - {"params"})
        apply = partial(module.apply, variables, *args, method=method, rngs=rngs, **arguments)
        for mutable in attempts:
            with suppress(ModifyScopeVariableError):
                return self._keep(*apply(mutable=mutable))
        return self._keep(*apply(mutable=last))

    def _mutable_in_turn(self, collections: set[str]) -> list[list[str]]:
        """A module may take its mode from what is mutable, so in evaluation only what it insists on is."""
        cautious = [[], sorted(collections - {"batch_stats"})] if self.deterministic and collections else []
        return [*cautious, sorted(collections)]

    def _keep(self, output: Any, updated: Mapping[str, Any]) -> Any:
        for collection, path in self.located:
            if collection in updated and not (self.deterministic and collection == "batch_stats"):
                self._variable(path).set_value(reduce(getitem, path, updated[collection]))
        return output

    def _variable(self, path: tuple[str, ...]) -> nnx.Variable:
        node: Any = self
        for name in path:
            node = getattr(node, name)
        return node


def _attach(layer: nnx.Module, collection: str, path: tuple, tree: Mapping) -> list[tuple[str, tuple]]:
    located = []
    for name, value in tree.items():
        if isinstance(value, Mapping):
            if name not in vars(layer):
                setattr(layer, name, _Layer())
            located += _attach(getattr(layer, name), collection, (*path, name), value)
        else:
            setattr(layer, name, nnx.Param(value) if collection == "params" else nnx.BatchStat(value))
            located.append((collection, (*path, name)))
    return located
