"""Finds every Python value that a hook can see, so that a compiled step is never used on stale ones.

A survey starts from the trainer's attributes that the hooks read, and follows containers, objects, closures
and globals. Two surveys with equal tokens allow the same compiled step.
"""

import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from jflaxit.checks import holds_numbers
from jflaxit.engine.holders import (
    Holder,
    holder_of_arguments,
    holder_of_attributes,
    holder_of_cell,
    holder_of_items,
)
from jflaxit.engine.values import (
    History,
    Leaf,
    Put,
    Same,
    Zone,
    content_of,
    is_library,
    is_ours,
    is_users_object,
    names_in_class,
    random_state,
    shapes_of,
)
from jflaxit.errors import HookError
from jflaxit.language import finish_imports, frozendict, is_dict, names_in
from jflaxit.model import Model, Parameters
from jflaxit.model.binding import belongs_to_a_model
from jflaxit.model.model import ModelPart
from jflaxit.optimizer import Optimizer
from jflaxit.scope import Cell

MAX_VALUES = 200_000
#: Begins the path of a probe that watches one.
RANDOM = "the random generator"
_LIBRARY_DEPTH = 4
_SMALL_ARRAY_BYTES = 1 << 20
_TEXT = (str, bytes, type(None))
_PLAIN_TYPES = {bool, int, float, *_TEXT}
_MISSING = object()


class Survey:
    def __init__(self, host: Any, history: History, constant: set[str] | None) -> None:
        """Values at the paths in `constant` never become arguments. With None, no value does."""
        self.tokens: list[Any] = []
        self.leaves: list[Leaf] = []
        self.holders: list[Holder] = []
        self.names: dict[str, None] = {}
        self.parts: dict[Model | Optimizer, None] = {}
        self.cells: dict[Cell, Any] = {}
        #: State that a hook could change in place: (path, zone, how to read it, what it was).
        self.probes: list[tuple[str, Zone, Callable[[], Any], Any]] = []
        self._host, self._history, self._constant = host, history, constant
        self._attributes = object.__getattribute__(host, "__dict__")
        self._seen: dict[Any, int] = {}
        self._paths: list[tuple[int, str]] = []
        self._library_depth = 0

    @property
    def arguments(self) -> list[Leaf]:
        return [leaf for leaf in self.leaves if leaf.is_argument]

    def difference(self, tokens: list[Any]) -> str | None:
        """The path of the first value that is not as an earlier survey found it."""
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        index = next((index for index, (mine, theirs) in pairs if mine != theirs), None)
        return None if index is None else [path for start, path in self._paths if start <= index][-1]

    def restore(self) -> None:
        """Put back every value as it was when surveyed."""
        for cell, value in self.cells.items():
            cell.value = value
        for holder in reversed(self.holders):
            if holder.zone is not Zone.LIBRARY:
                holder.reset(holder.original)

    def add_attribute(self, name: str) -> None:
        self.names[name] = None
        inherited = [vars(cls)[name] for cls in type(self._host).__mro__ if name in vars(cls)]
        value = self._attributes.get(name, inherited[0] if inherited else _MISSING)
        self.visit(f"self.{name}", value, functools.partial(self._attributes.__setitem__, name), Zone.TRAINER)
        for overridden in inherited[1:]:
            if inspect.isfunction(overridden):
                self.visit(f"super().{name}", overridden)

    def visit(self, path: str, value: Any, put: Put = None, zone: Zone = Zone.OUTSIDE) -> None:
        if len(self.tokens) > MAX_VALUES:
            raise HookError(
                f"The hooks can see more than {MAX_VALUES:,} Python values (at {path}), too many to watch "
                "for changes. Keep large data in arrays, or in an attribute that no hook reads."
            )
        if path in self._history.volatile or value is self._host:
            return
        self._paths.append((len(self.tokens), path))
        if isinstance(value, _TEXT):
            self.tokens.append(value)
        elif isinstance(value, int | float | np.generic | np.ndarray | jax.Array):
            self._add_leaf(Leaf(path, value, None if zone is Zone.LIBRARY else put), zone)
        elif isinstance(value, tuple):
            rebuild = getattr(value, "_make", tuple)
            self._visit_frozen(path, value, dict(enumerate(value)), lambda d: rebuild(d.values()), put, zone)
        elif isinstance(value, (frozendict, types.MappingProxyType)):
            self._visit_frozen(path, value, dict(value), type(value), put, zone)
        elif isinstance(value, types.MethodType):
            self.visit(path, value.__func__, None, zone)
            self.visit(path, value.__self__, None, zone)
        elif self._is_new(id(value)):
            self._visit_object(path, value, zone)

    def _is_new(self, key: Any) -> bool:
        if key in self._seen:
            self.tokens.append(("alias", self._seen[key]))
            return False
        self._seen[key] = len(self._seen)
        return True

    def _add_leaf(self, leaf: Leaf, zone: Zone) -> None:
        self.leaves.append(leaf)
        if self._constant is None:
            return
        value, history = leaf.value, self._history
        is_flag_or_text = isinstance(value, bool) or (
            isinstance(value, np.ndarray | np.generic) and not holds_numbers(value)
        )
        if leaf.put is not None and leaf.path not in self._constant and not is_flag_or_text:
            is_attribute = zone is Zone.TRAINER and leaf.path.removeprefix("self.") in self.names
            if isinstance(value, jax.Array) or (isinstance(value, np.ndarray) and is_attribute):
                leaf.is_argument = True
            elif leaf.path not in history.changing:
                content = content_of(value)
                if history.last_seen.setdefault(leaf.path, content) != content:
                    history.changing.add(leaf.path)
            leaf.is_argument |= leaf.path in history.changing
        if leaf.is_argument:
            self.tokens.append(shapes_of(value))
        elif isinstance(value, np.ndarray):
            self.tokens.append(self._probe(leaf.path, zone, lambda: content_of(value)))
        else:
            self.tokens.append(content_of(value))

    def _probe(self, path: str, zone: Zone, read: Callable[[], Any]) -> Any:
        state = read()
        self.probes.append((path, zone, read, state))
        return state

    def _visit_frozen(
        self, path: str, value: Any, members: dict, rebuild: Callable[[dict], Any], put: Put, zone: Zone
    ) -> None:
        """A container in which a member can be swapped only by replacing the whole."""
        self.tokens.append(type(value))

        def put_member(key: Any, member: Any) -> None:
            members[key] = member
            if put is not None:
                put(rebuild(dict(members)))

        self._visit_members(members, lambda key: f"{path}[{key!r}]", put and put_member, zone)

    def _visit_holder(self, holder: Holder, zone: Zone) -> None:
        holder.zone = zone
        self.holders.append(holder)
        self._visit_members(holder.original, holder.path_of, holder.put, zone)

    def _visit_members(self, members: dict, path_of: Callable[[Any], str], put: Any, zone: Zone) -> None:
        self.tokens.append(tuple(members))
        if len(members) > 64 and set(map(type, members.values())) <= _PLAIN_TYPES:
            self.tokens.append(tuple(members.values()))
            return
        for key, member in members.items():
            self.visit(path_of(key), member, put and functools.partial(put, key), zone)

    def _is_library(self, module_name: str | None) -> bool:
        return is_library(module_name or "", self._host.__class__)

    def _visit_object(self, path: str, value: Any, zone: Zone) -> None:
        if isinstance(value, Model | Optimizer):
            self._add_part(path, value)
        elif isinstance(value, Parameters | ModelPart):
            self.tokens.append(Same(value))
            for model in value.models if isinstance(value, Parameters) else [value.model]:
                self.visit(path, model)
        elif isinstance(value, nnx.Variable):
            self._visit_variable(path, value, zone)
        elif isinstance(value, dict | list):
            self.tokens.append(type(value))
            self._visit_holder(holder_of_items(path, value), zone)
        elif isinstance(value, set | deque):
            self.tokens.append(self._probe(path, zone, lambda: list(map(Same, list(value)))))
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self._probe(f"{RANDOM} {path}", Zone.TRAINER, lambda: random_state(value))
        elif isinstance(value, functools.partial):
            self.visit(path, (value.func, value.keywords), None, zone)
            self._visit_holder(holder_of_arguments(path, value), zone)
        elif isinstance(value, types.FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, type):
            self._visit_namespace(value, tuple(k for k in vars(value) if k == "__call__" or k[:2] != "__"))
        elif isinstance(value, property | staticmethod | classmethod):
            self.visit(path, value.fget if isinstance(value, property) else value.__func__)
        else:
            self._visit_instance(path, value, zone)

    def _add_part(self, path: str, part: Model | Optimizer) -> None:
        self.parts[part] = None
        if isinstance(part, Optimizer):
            cells, inner = part.cells, part.params.models
            self.tokens.append(part)
        else:
            part.binding.pull()
            cells, inner = (
                [*part.binding.cells.values(), *part.averages.values()],
                part.binding.layout.statics,
            )
            shapes = shapes_of([cell.value for cell in cells])
            self.tokens.append(
                (part, part.binding.layout, part.is_evaluating, part.uses_averages, cells, shapes)
            )
        for cell in cells:
            self.cells.setdefault(cell, cell.value)
        for index, held in enumerate(inner):
            self.visit(f"{path}.module<{index}>", held)

    def _visit_variable(self, path: str, variable: nnx.Variable, zone: Zone) -> None:
        if belongs_to_a_model(variable) and zone is not Zone.LIBRARY:
            raise HookError(
                f"A hook uses {path}, which is part of a Model, without going through that Model, so it "
                "would see old weights and get no gradient. Use self.net(...) or self.net.module."
            )
        self.tokens.append(Same(variable.get_raw_value()))

    def _visit_function(self, path: str, function: types.FunctionType) -> None:
        self.tokens.append(Same(function.__code__))
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)
        if self._is_library(function.__globals__.get("__name__")):
            # A decorator or a factory such as an Optax schedule: what it encloses makes it what it is.
            for name, cell in cells.items():
                self._visit_library(holder_of_cell(f"{path}:{name}", cell))
            return
        names = names_in(function.__code__)
        finish_imports(function.__globals__, names)
        self.visit(f"{function.__qualname__}:keywords", function.__kwdefaults__)
        self._visit_holder(holder_of_arguments(function.__qualname__, function), Zone.OUTSIDE)
        holders = [
            holder_of_cell(f"{function.__qualname__}:{name}", cell)
            for name, cell in cells.items()
            if self._is_new(id(cell))
        ]
        module = function.__globals__.get("__name__", "")
        holders.append(holder_of_attributes(module, function.__globals__, self._unseen(module, names)))
        for holder in holders:
            self._visit_holder(holder, Zone.OUTSIDE)
        used = [*(function.__globals__.get(name) for name in names), *_contents(holders)]
        for value in used:
            if isinstance(value, types.ModuleType):
                self._visit_module(value, names)

    def _unseen(self, owner: Any, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if self._is_new((owner, name))]

    def _visit_module(self, module: types.ModuleType, names: tuple[str, ...]) -> None:
        if module is np.random or (module is np and "random" in names):
            self._probe(f"{RANDOM} np.random", Zone.TRAINER, lambda: random_state(np.random))
        elif module is random:
            self._probe(f"{RANDOM} random", Zone.TRAINER, random.getstate)
        elif not self._is_library(module.__name__):
            finish_imports(vars(module), names)
            holder = holder_of_attributes(module.__name__, vars(module), self._unseen(module.__name__, names))
            self._visit_holder(holder, Zone.OUTSIDE)
            for value in holder.original.values():
                if isinstance(value, types.ModuleType):
                    self._visit_module(value, names)

    def _visit_namespace(self, cls: type, names: tuple[str, ...]) -> None:
        self.tokens.append(Same(cls))
        if self._is_library(cls.__module__):
            return
        if isinstance(self._host, cls):
            # The trainer's methods are surveyed as they are read; those that no step calls do not count.
            names = tuple(
                k for k in names if not callable(vars(cls)[k]) and not hasattr(vars(cls)[k], "__get__")
            )
        self._visit_holder(holder_of_attributes(cls.__qualname__, cls, names), Zone.OUTSIDE)
        for base in cls.__bases__:
            self.visit(base.__qualname__, base)

    def _visit_instance(self, path: str, value: Any, zone: Zone) -> None:
        cls = type(value)
        if isinstance(value, types.ModuleType):
            self.tokens.append(Same(value))
        elif isinstance(value, nnx.Pytree):
            self.visit(cls.__qualname__, cls)
            names = [name for name in vars(value) if not name.startswith("_pytree")]
            self._visit_holder(holder_of_attributes(path, value, names), zone)
        elif is_ours(value):
            self._visit_dataset(path, value)
        elif not is_users_object(value, self._host):
            self.tokens.append(Same(value))
            self._visit_library(holder_of_attributes(path, value))
        else:
            self.visit(cls.__qualname__, cls)
            self._visit_holder(holder_of_attributes(path, value), zone)

    def _visit_dataset(self, path: str, data: Any) -> None:
        """A dataset or the like. Its samples are large and in use by other threads, so they are left out."""
        held, named = getattr(data, "__dict__", {}), names_in_class(self._host.__class__)
        own = named | names_in_class(data.__class__)
        visible = {k: v for k, v in held.items() if k[0] != "_" or k in own}
        visible = {k: v for k, v in visible.items() if not k.startswith(("dataset_", "loader_"))}
        followed = [name for name, value in visible.items() if name in named or _is_setting(value)]
        arrays = (value for value in visible.values() if isinstance(value, np.ndarray | jax.Array))
        self.tokens.append([Same(data), *(Same(array) for array in arrays if not _is_setting(array))])
        self._visit_library(holder_of_attributes(path, data, followed))

    def _visit_library(self, holder: Holder) -> None:
        if self._library_depth < _LIBRARY_DEPTH:
            self._library_depth += 1
            self._visit_holder(holder, Zone.LIBRARY)
            self._library_depth -= 1


def _contents(holders: list[Holder]) -> Iterator[Any]:
    return (value for holder in holders for value in holder.original.values())


def _is_setting(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.nbytes <= _SMALL_ARRAY_BYTES
    if isinstance(value, list | tuple) or is_dict(value):
        return set(map(type, value.values() if is_dict(value) else value)) <= _PLAIN_TYPES
    return type(value) in _PLAIN_TYPES or isinstance(value, np.generic)
