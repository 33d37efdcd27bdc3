"""A selection of parameters, as `Model.parameters()` gives it and `Optimizer` takes it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from flax import nnx

from jflaxit.errors import ConfigError
from jflaxit.model.binding import Path, WeightCell, dotted

if TYPE_CHECKING:
    from jflaxit.model.model import Model


class Parameter(NamedTuple):
    model: Model
    name: str
    path: tuple[Any, ...]

    @property
    def cell(self) -> WeightCell:
        try:
            return self.model.binding.cells[self.name]
        except KeyError:
            raise ConfigError(
                f"The parameter {self.name} has been removed from its module. "
                "Make a new Optimizer after changing a network's layers."
            ) from None


class Parameters:
    """Iterating gives the current arrays, so `jax.tree.leaves` and `for` work. Join two with `+`."""

    def __init__(self, members: Sequence[Parameter]) -> None:
        self.members = list({id(member.cell): member for member in members}.values())

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[jax.Array]:
        for model in self.models:
            _ = model.module  # Takes in edits to the module, and tells a step that its weights are in use.
        return (member.cell.share() for member in self.members)

    def __add__(self, other: Parameters) -> Parameters:
        return Parameters(self.members + other.members)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(member.name for member in self.members)})"

    @property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(member.model for member in self.members))

    def picked_by(self, selector: Any) -> Parameters:
        """The members that a name pattern, an NNX filter, a `Parameters` or a list of those picks."""
        if isinstance(selector, list | tuple):
            cells = {id(m.cell) for each in selector for m in self.picked_by(each).members}
            return Parameters([member for member in self.members if id(member.cell) in cells])
        paths: dict[int, list[Path]] = defaultdict(list)
        for model in self.models:
            for path, variable in _every_way(model.binding.module):
                paths[id(variable)].append(path)
        picked = [
            member
            for member in self.members
            if any(_picks(selector, member, path) for path in [member.path, *paths[id(member.cell.leaf)]])
        ]
        if not picked:
            names = ", ".join(member.name for member in self.members[:20])
            raise ConfigError(
                f"The filter {selector!r} picks no parameter. Give a layer's name or a pattern such as "
                f"'*.bias'. The parameters are: {names}{', ...' if len(self) > 20 else ''}"
            )
        return Parameters(picked)

    def without(self, selector: Any) -> Parameters:
        dropped = {id(member.cell) for member in self.picked_by(selector).members}
        return Parameters([member for member in self.members if id(member.cell) not in dropped])


def _every_way(node: Any, path: Path = (), within: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Flax names a shared variable by the first way to it alone."""
    if isinstance(node, nnx.Variable):
        yield path, node
    elif isinstance(node, nnx.Pytree | dict | list | tuple) and id(node) not in within:
        members = vars(node) if isinstance(node, nnx.Pytree) else node
        for key, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _every_way(member, (*path, key), (*within, id(node)))


def _picks(selector: Any, member: Parameter, path: Path) -> bool:
    if isinstance(selector, str):
        return fnmatchcase(dotted(path), selector) or fnmatchcase(dotted(path), selector + ".*")
    if isinstance(selector, Parameters):
        return any(member.cell is other.cell for other in selector.members)
    return bool(nnx.filterlib.to_predicate(selector)(path, member.cell.leaf))


def _as_list(_: None, arrays: Any) -> Any:
    """What a function mapped over parameters gives is just a list."""
    return list(arrays)


jax.tree_util.register_pytree_node(Parameters, lambda parameters: (list(parameters), None), _as_list)
