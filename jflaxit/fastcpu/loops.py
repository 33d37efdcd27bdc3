"""Takes matrix products out of a scan, such as a recurrent layer's, and does each for all steps at once.

Of a recurrent layer's six products only two must wait for the step before.
"""

import functools
from collections import Counter
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jflaxit.equations import Equations, downstream, inputs_of, outputs_of, read, run, variables
from jflaxit.fastcpu.graph import Graph, Replacement
from jflaxit.fastcpu.recurrent import with_prepared_weights, with_stored_gates
from jflaxit.fastcpu.scans import Scan, with_fewer_rows

_SUMS, _RESHAPES = ("add", "add_any"), ("transpose", "reshape")
# What is newly kept for all steps may be this large, or as large as what the scan keeps already.
_MAX_KEPT_ELEMENTS = 1 << 24


def _size(atoms: Any) -> int:
    return sum(atom.aval.size for atom in atoms)


class _Loop(Scan):
    def __init__(self, equation: core.JaxprEqn) -> None:
        super().__init__(equation)
        body = self.body
        self._uses = Counter(
            variables([*(atom for each in body.eqns for atom in each.invars), *body.outvars])
        )
        products = [
            each for each in body.eqns if each.primitive is lax.dot_general_p and self._is_usual(each)
        ]
        #: Products of a row and a weight.
        self.before = [
            each for each in products if self._reads(each, self.rows) == self._reads(each, self.fixed) == 1
        ]
        #: Products with a weight whose results only leave the loop, and what follows from them.
        tails = [
            self._tail(each)
            for each in products
            if self._reads(each, self.fixed) == 1 > self._reads(each, self.rows)
        ]
        last = {id(each) for tail in tails for each in tail}
        self.after = [each for each in body.eqns if id(each) in last]
        #: By carried variable, the way from a product to it, if it only sums that product up.
        self.sums = dict(
            filter(None, (self._sum(each) for each in products if not self._reads(each, self.fixed)))
        )
        # The gradient of a bias sums what a weight's gradient needs to be kept anyway.
        kept = inputs_of([path[0] for path in self.sums.values()])
        totals = (each for each in body.eqns if each.primitive is lax.reduce_sum_p)
        self.sums |= filter(None, (self._sum(each) for each in totals if self._reads(each, kept)))
        moved = {*map(id, self.before), *last, *(id(each) for path in self.sums.values() for each in path)}
        self.inside = [each for each in body.eqns if id(each) not in moved]
        later = [
            *inputs_of([*self.after, *(path[0] for path in self.sums.values())]),
            *variables(self.results),
        ]
        known = {*self.fixed, *self.rows, *outputs_of([*self.before, *self.after])}
        self.stacked = [var for var in dict.fromkeys(later) if var not in known]

    @staticmethod
    def _is_usual(product: Any) -> bool:
        return len(variables(product.invars)) == 2 and product.outvars[0].aval.dtype == jnp.float32

    @staticmethod
    def _reads(product: core.JaxprEqn, among: list) -> int:
        return sum(operand in among for operand in product.invars)

    def _tail(self, product: core.JaxprEqn) -> Equations:
        following = downstream(self.body.eqns, product.outvars)
        is_simple = all(each.primitive.name in _SUMS + _RESHAPES for each in following)
        is_carried = {*outputs_of([product, *following])} & {*variables(self.carry.values())}
        return [product, *following] if is_simple and not is_carried else []

    def _sum(self, product: core.JaxprEqn) -> tuple[core.Var, Equations] | None:
        *steps, last = path = [product, *downstream(self.body.eqns, product.outvars)]
        if last.primitive.name not in _SUMS or any(
            each.primitive.name not in _RESHAPES for each in steps[1:]
        ):
            return None
        for total in variables(last.invars):
            is_alone = all(self._uses[var] == 1 for var in [total, *(each.outvars[0] for each in path)])
            if is_alone and self.carry.get(total) is last.outvars[0]:
                return total, path
        return None

    @property
    def is_worth_it(self) -> bool:
        kept, present = _size([*outputs_of([*self.before, *self.after]), *self.stacked]), _size(self.results)
        room = max(_MAX_KEPT_ELEMENTS / max(self.options["length"], 1), present + _size(self.rows))
        return (
            len(self.inside) < len(self.body.eqns) and self.options["length"] > 1 and kept - present <= room
        )


def _for_all_steps(loop: _Loop, equations: Equations, fixed: dict, rows: dict) -> dict:
    names = [var for var in inputs_of(equations) if var in rows]

    def one_step(*row: jax.Array) -> list[jax.Array]:
        return list(run(loop.body, equations, fixed | dict(zip(names, row, strict=True))).values())

    results = jax.vmap(one_step)(*read(names, rows)) if equations else []
    return dict(zip(outputs_of(equations), results, strict=True))


def _summed_over_steps(loop: _Loop, total: core.Var, start: jax.Array, rows: dict) -> jax.Array:
    first, *path = loop.sums[total]
    params, operands = first.params, read(first.invars, rows)
    if first.primitive is lax.reduce_sum_p:
        summed = lax.reduce_sum(operands[0], (0, *(axis + 1 for axis in params["axes"])))
    else:
        contracted, batch = (
            [[axis + 1 for axis in axes] for axes in pair] for pair in params["dimension_numbers"]
        )
        numbers: Any = [[0, *axes] for axes in contracted], batch
        left, right = operands
        summed = lax.dot_general(left, right, numbers, params["precision"], params["preferred_element_type"])
    return run(loop.body, path, {first.outvars[0]: summed, total: start})[loop.carry[total]]


def _compute(loop: _Loop, *operands: jax.Array) -> list[jax.Array]:
    values = dict(zip(loop.body.invars, operands, strict=True))
    fixed, rows = ({var: values[var] for var in part} for part in (loop.fixed, loop.rows))
    rows |= _for_all_steps(loop, loop.before, fixed, rows)
    carried, names = [var for var in loop.carry if var not in loop.sums], list(rows)
    inside = with_stored_gates(with_prepared_weights(loop.inside, fixed))

    def step(carry: list, row: list) -> tuple[list, list]:
        known = fixed | dict(zip([*carried, *names], [*carry, *row], strict=True))
        known |= run(loop.body, inside, known)
        return read([loop.carry[var] for var in carried], known), read(loop.stacked, known)

    ends, stacks = lax.scan(step, read(carried, values), read(names, rows), **loop.options)
    rows |= zip(loop.stacked, stacks, strict=True)
    rows |= _for_all_steps(loop, loop.after, fixed, rows)
    last = dict(zip(carried, ends, strict=True))
    last |= {total: _summed_over_steps(loop, total, values[total], rows) for total in loop.sums}
    return [*read(loop.carry, last), *read(loop.results, rows)]


def scan(equation: core.JaxprEqn, graph: Graph) -> Replacement | None:
    if equation.effects or equation.params["jaxpr"].constvars:
        return None
    if fewer := with_fewer_rows(equation, graph):
        return fewer
    loop = _Loop(equation)
    # A result that is the same at every step has no row to be read from.
    is_usual = all(not isinstance(atom, core.Literal) and atom not in loop.fixed for atom in loop.results)
    if not (is_usual and loop.is_worth_it):
        return None
    return Replacement(functools.partial(_compute, loop), equation.invars, is_final=False)
