"""Keeps a Flax module and the flat list of cells that a step works on in agreement.

The user's module is never run. Each call runs a fresh copy built from the cells, so that layers which
overwrite their own kernel (SpectralNorm, WeightNorm) do no harm and a call can sit inside `jax.grad`.
"""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jflaxit.errors import HookError
from jflaxit.scope import Cell

Path = tuple[Any, ...]
_PLAIN = (bool, int, float, str, type(None))


def dotted(path: Path) -> str:
    return ".".join(dotted(part) if isinstance(part, tuple) else str(part) for part in path)


def _value_of(leaf: Any) -> Any:
    return leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf


class WeightCell(Cell):
    """The cell of one Flax variable, or of a bare array that a module holds."""

    __slots__ = ("leaf", "synced")

    def __init__(self, leaf: Any) -> None:
        super().__init__(_value_of(leaf))
        self.leaf = leaf
        self.synced = self.value

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.leaf, nnx.Param)


# Models that share a layer must share its cells, or each would train a copy of its own.
_cells_by_variable: weakref.WeakValueDictionary[int, WeightCell] = weakref.WeakValueDictionary()


def belongs_to_a_model(variable: nnx.Variable) -> bool:
    return id(variable) in _cells_by_variable


def _cell_of(leaf: Any) -> WeightCell:
    cell = WeightCell(leaf)
    return _cells_by_variable.setdefault(id(leaf), cell) if isinstance(leaf, nnx.Variable) else cell


@dataclass(frozen=True, eq=False)
class Layout:
    """Everything about a module but its values. Equal layouts of one module are the same object."""

    graphdef: Any
    paths: list[Path]
    leaves: list[Any]
    #: Paths of the layers inside SpectralNorm and WeightNorm.
    normalized: list[Path]
    #: The layers' classes and the objects they hold: whatever else a forward pass may read.
    statics: list[Any]

    @property
    def is_random(self) -> bool:
        return any(isinstance(leaf, nnx.RngKey) for leaf in self.leaves)


class Copy:
    """A throw-away module with the given values. With a key, its random streams start from that key."""

    def __init__(self, layout: Layout, values: Sequence[Any], key: jax.Array | None) -> None:
        self._layout = layout
        self._keyed = key is not None
        self._values = list(values)
        leaves = []
        for index, leaf in enumerate(layout.leaves):
            if key is not None and isinstance(leaf, nnx.RngKey):
                stream, shape = jax.random.fold_in(key, index), values[index].shape
                self._values[index] = jax.random.split(stream, shape) if shape else stream
            elif key is not None and isinstance(leaf, nnx.RngCount):
                self._values[index] = jnp.zeros_like(values[index])
            value = self._values[index]
            leaves.append(leaf.replace(value) if isinstance(leaf, nnx.Variable) else value)
        state = nnx.from_flat_state(zip(layout.paths, leaves, strict=True))
        self.module = nnx.merge(layout.graphdef, state, copy=True)
        #: As of the last `changes`: what calls have added (by `sow` or in place of None), and if they drew.
        self.sown: dict[Path, Any] = {}
        self.has_drawn = False
        #: The parameters, by position, that calls have given another array and that `changes` has left out.
        self.reassigned: dict[int, Any] = {}

    def show(self, variables: dict[Path, Any]) -> None:
        """Give the copy what a call has left on another."""
        if variables:
            layers = dict(nnx.iter_modules(self.module))
            for path, value in variables.items():
                # Flax's update cannot put an array where None is.
                if path[:-1] in layers and getattr(layers[path[:-1]], str(path[-1]), value) is None:
                    setattr(layers[path[:-1]], path[-1], value)
            nnx.update(self.module, nnx.from_flat_state(variables.items()))
            self.changes(parameters=False)

    def changes(self, *, parameters: bool) -> dict[int, Any]:
        """The values, by position, that have changed on the copy since this was last asked."""
        current = dict(nnx.to_flat_state(nnx.state(self.module)))
        changed = {}
        for index, path in enumerate(self._layout.paths):
            leaf = current.pop(path, None)
            if leaf is None or _value_of(leaf) is self._values[index]:
                continue
            self._values[index] = _value_of(leaf)
            if isinstance(leaf, nnx.RngState) and self._keyed:
                self.has_drawn = True
                continue
            normalized = any(path[: len(layer)] == layer for layer in self._layout.normalized)
            if not isinstance(leaf, nnx.Param) or (parameters and not normalized):
                changed[index] = self._values[index]
            elif not normalized:
                self.reassigned[index] = self._values[index]
        self.sown = current
        return changed

    def call(self, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        before = plain_attributes(nnx.iter_modules(self.module))
        output = getattr(self.module, method)(*args, **kwargs)
        for layer, name, value in before:
            if value is not None and getattr(layer, name, value) is not value:
                raise HookError(
                    f"{type(layer).__name__} changes its attribute {name!r} in the forward pass, and that "
                    f"change would be lost. Return the value, or hold it in self.{name} = nnx.Variable(...)."
                )
        return output


def plain_attributes(layers: Iterable[tuple[Path, nnx.Module]]) -> list[tuple[nnx.Module, str, Any]]:
    """The flags, numbers and strings of every layer."""
    return [
        (layer, name, value)
        for _, layer in layers
        for name, value in vars(layer).items()
        if isinstance(value, _PLAIN)
    ]


@dataclass(frozen=True)
class _Split:
    layout: Layout
    cells: dict[str, WeightCell]
    layers: list[tuple[Path, nnx.Module]]
    #: Comparing these by identity finds any edit to the structure far faster than a new split.
    contents: list[tuple[dict | list, tuple]]

    @property
    def is_current(self) -> bool:
        return all(
            len(holder) == len(members) and all(map(operator.is_, _members(holder), members, strict=True))
            for holder, members in self.contents
        )


class Binding:
    """The cells of one module. `pull` takes in the user's edits; `push` shows a step's results."""

    def __init__(self, module: nnx.Module, averages: dict[str, Cell]) -> None:
        self.module, self._averages = module, averages
        self.loads = 0
        #: Given an averaged parameter's cell and earlier value, in place of `_take_edit`.
        self.on_edit: Callable[[Cell, jax.Array], None] | None = None
        self._layouts: list[Layout] = []
        self._present = self._split()
        #: Each evaluation leaves a module's training modes and returns to them.
        self._previous: _Split | None = None

    @property
    def layout(self) -> Layout:
        return self._present.layout

    @property
    def cells(self) -> dict[str, WeightCell]:
        return self._present.cells

    def layers(self) -> Iterable[tuple[Path, nnx.Module]]:
        is_current = self._present.is_current
        return self._present.layers if is_current else nnx.iter_modules(self.module)

    def _split(self) -> _Split:
        graphdef, state = nnx.split(self.module)
        flat = list(nnx.to_flat_state(state))
        paths, leaves = [path for path, _ in flat], [leaf for _, leaf in flat]
        nodes = list(nnx.iter_graph(self.module))
        holders = [
            vars(node) if isinstance(node, nnx.Pytree) else node
            for _, node in nodes
            if isinstance(node, nnx.Pytree | dict | list)
        ]
        known = [layout for layout in self._layouts if (layout.graphdef, layout.paths) == (graphdef, paths)]
        if not known:
            self._layouts = [*self._layouts[-7:], _layout(graphdef, paths, leaves, nodes)]
        return _Split(
            known[0] if known else self._layouts[-1],
            {dotted(path): _cell_of(leaf) for path, leaf in flat},
            [(path, node) for path, node in nodes if isinstance(node, nnx.Module)],
            [(holder, tuple(_members(holder))) for holder in holders],
        )

    def pull(self) -> None:
        if not (left := self._present).is_current:
            previous = self._previous
            self._present = previous if previous and previous.is_current else self._split()
            # The cell of a bare array moves on from the array that it was made for.
            can_return = all(isinstance(cell.leaf, nnx.Variable) for cell in left.cells.values())
            self._previous = left if can_return else None
        for name, cell in self.cells.items():
            shown = left.cells.get(name, cell).synced if name in self._averages else None
            if (value := _value_of(cell.leaf)) is not cell.synced:
                cell.value = cell.synced = value
                # In eval mode no layer changes its statistics, so someone has set them on purpose.
                self.loads += isinstance(cell.leaf, nnx.BatchStat)
            if shown is not None and shown is not value and shown.shape == value.shape:
                with jax.ensure_compile_time_eval():  # It may be noticed under a jit of the user's own.
                    if self.on_edit:
                        self.on_edit(cell, shown)
                    else:
                        _take_edit(self._averages[name], shown, value)

    def push(self) -> None:
        for path, cell in zip(self.layout.paths, self.cells.values(), strict=True):
            if cell.value is cell.synced:
                continue
            cell.synced = cell.share()
            if isinstance(cell.leaf, nnx.Variable):
                cell.leaf.set_raw_value(cell.synced)
            else:
                cell.leaf = cell.synced
                nnx.update(self.module, nnx.from_flat_state([(path, cell.synced)]))

    def push_loaded(self) -> None:
        """`push`, for values that were loaded and must outlast an evaluation under way."""
        self.loads += 1
        self.push()

    def synced_module(self) -> nnx.Module:
        self.pull()
        self.push()
        return self.module

    def commit(self, changes: dict[int, Any]) -> None:
        """Keep new values. No gradient flows into statistics, nor into whatever a weight was set from."""
        cells = list(self.cells.values())
        for index, value in changes.items():
            cell = cells[index]
            if cell.is_parameter and (value.shape, value.dtype) == (cell.value.shape, cell.value.dtype):
                value = _in_place_of(cell.value, value)
            elif isinstance(cell.leaf, nnx.BatchStat | nnx.Param):
                value = jax.lax.stop_gradient(value)
            cell.value = value


def _take_edit(average: Cell, before: jax.Array, after: jax.Array) -> None:
    """An edit, such as pruning, also holds for the moving average, which is what is validated and saved."""
    average.value = jnp.where(after == before, average.value, after).astype(average.value.dtype)


@jax.custom_jvp
def _in_place_of(old: jax.Array, new: jax.Array) -> jax.Array:
    """`new`, with its gradient credited to `old`: an edited weight is still the same parameter."""
    return new


_in_place_of.defjvp(lambda values, tangents: (values[1], tangents[0]))


def _members(holder: dict | list) -> Iterable[Any]:
    return holder.values() if isinstance(holder, dict) else holder


def _layout(graphdef: Any, paths: list[Path], leaves: list[Any], nodes: list[tuple[Path, Any]]) -> Layout:
    normalized = [path for path, node in nodes if isinstance(node, nnx.SpectralNorm | nnx.WeightNorm)]
    statics: dict[int, Any] = {}
    for _, node in nodes:
        if not isinstance(node, nnx.Module):
            continue
        is_flaxs = type(node).__module__.startswith("flax.")
        for held in (type(node), *(v for k, v in vars(node).items() if not k.startswith("_pytree"))):
            if is_flaxs and not isinstance(held, FunctionType | partial):
                continue
            if not isinstance(held, (*_PLAIN, nnx.Pytree)) and not nnx.has_data(held):
                statics[id(held)] = held
    return Layout(graphdef, paths, leaves, normalized, list(statics.values()))
