"""What a rule may know of the jaxpr around its equation, and what it answers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jflaxit.equations import read

Order = tuple[int, ...]
#: By the identity of a value that is stored with its axes in another order: the value, and that order.
Orders = dict[int, tuple[Any, Order]]


class Graph:
    """A jaxpr that is being evaluated in order."""

    def __init__(self, jaxpr: core.Jaxpr, args: Sequence[Any], orders: Orders) -> None:
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args], strict=True))
        self.orders = orders
        self._makers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self._users = defaultdict(list)
        for equation in jaxpr.eqns:
            for atom in equation.invars:
                self._users[id(atom)].append(equation)

    def maker(self, atom: Any) -> core.JaxprEqn | None:
        return None if isinstance(atom, core.Literal) else self._makers.get(atom)

    def users(self, atom: Any) -> list[core.JaxprEqn]:
        return self._users[id(atom)]

    def is_computed(self, atom: Any) -> bool:
        return isinstance(atom, core.Literal) or atom in self.values

    def order(self, atom: Any) -> Order | None:
        known = None if isinstance(atom, core.Literal) else self.orders.get(id(self.values.get(atom)))
        return known[1] if known else None

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return read(atoms, self.values)


class Replacement(NamedTuple):
    """`function` of the `operands` gives the equation's result or, with `also`, a list of results."""

    function: Callable
    operands: Sequence[Any]
    #: The variables of later equations that are computed along with it.
    also: Sequence[core.Var] = ()
    #: False if the rules are to be applied to what `function` does, too.
    is_final: bool = True
    #: The order in which the result's axes are stored, if not their own.
    order: Order | None = None


#: By primitive. A rule returns None to keep XLA's own form.
Rules = Mapping[str, Callable[[core.JaxprEqn, Graph], Replacement | None]]
