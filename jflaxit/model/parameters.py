"""A selection of parameters, as `Model.parameters()` gives it and `Optimizer` takes it."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from flax import nnx

from jflaxit.errors import ConfigError
from jflaxit.model.binding import WeightCell

if TYPE_CHECKING:
    from jflaxit.model.model import Model


class Parameter(NamedTuple):
    model: "Model"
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

    def __add__(self, other: "Parameters") -> "Parameters":
        return Parameters(self.members + other.members)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(member.name for member in self.members)})"

    @property
    def models(self) -> list["Model"]:
        return list(dict.fromkeys(member.model for member in self.members))

    def picked_by(self, selector: Any) -> "Parameters":
        """The members that a name pattern, an NNX filter, a `Parameters` or a list of those picks."""
        if isinstance(selector, list | tuple):
            cells = {id(m.cell) for each in selector for m in self.picked_by(each).members}
            return Parameters([member for member in self.members if id(member.cell) in cells])
        picked = [member for member in self.members if _picks(selector, member)]
        if not picked:
            names = ", ".join(member.name for member in self.members[:20])
            raise ConfigError(
                f"The filter {selector!r} picks no parameter. Give a layer's name or a pattern such as "
                f"'*.bias'. The parameters are: {names}{', ...' if len(self) > 20 else ''}"
            )
        return Parameters(picked)

    def without(self, selector: Any) -> "Parameters":
        dropped = {id(member.cell) for member in self.picked_by(selector).members}
        return Parameters([member for member in self.members if id(member.cell) not in dropped])


def _picks(selector: Any, member: Parameter) -> bool:
    if isinstance(selector, str):
        return fnmatchcase(member.name, selector) or fnmatchcase(member.name, selector + ".*")
    if isinstance(selector, Parameters):
        return any(member.cell is other.cell for other in selector.members)
    return bool(nnx.filterlib.to_predicate(selector)(member.path, member.cell.leaf))


def _as_list(_: None, arrays: Any) -> Any:
    """What a function mapped over parameters gives is just a list."""
    return list(arrays)


jax.tree_util.register_pytree_node(Parameters, lambda parameters: (list(parameters), None), _as_list)
