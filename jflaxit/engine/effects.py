"""What a traced step did to Python state: assignments to repeat after each step, or a reason to refuse."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from jflaxit.engine.holders import Holder
from jflaxit.engine.survey import RANDOM, Survey
from jflaxit.engine.values import History, Zone
from jflaxit.engine.watch import Watch
from jflaxit.errors import HookError

_TRACED = object()


class Restart(BaseException):
    """The trace has found something that it must know from its start. No hook's `except` may catch this."""


@dataclass
class Assignment:
    """`holder[key] = value`, where holder is a position in the survey, or None for the trainer."""

    holder: int | None
    key: Any
    path: str
    structure: Any
    constants: list[Any]
    #: A Python number goes back as one.
    is_number: bool
    #: Whether steps also read it, so that each must see what the one before assigned.
    is_read: bool

    def apply(self, attributes: dict[str, Any], survey: Survey, arrays: Iterator[jax.Array]) -> None:
        value = self.structure.unflatten(next(arrays) if c is _TRACED else c for c in self.constants)
        put = attributes.__setitem__ if self.holder is None else survey.holders[self.holder].put
        put(self.key, value.item() if self.is_number else value)


def holds_tracer(host: Any, value: Any) -> bool:
    survey = Survey(host, History(), None)
    survey.visit("value", value)
    return any(isinstance(leaf.value, jax.core.Tracer) for leaf in survey.leaves)


def _refuse(path: str) -> HookError:
    if path.startswith(RANDOM):
        return HookError(
            f"A hook draws from {path.removeprefix(RANDOM).strip()}. A compiled step would draw once and "
            "reuse the numbers for ever. "
            "Use jax.random with the key self.rng(), such as jax.random.normal(self.rng(), shape)."
        )
    return HookError(
        f"A hook changes {path} in place, which a compiled step would do only once. Return the value in "
        "var_dic to log it, assign it to an attribute (self.total = self.total + loss), or pass jit=False."
    )


class Effects:
    """Compares everything surveyed with how it was when the step began."""

    def __init__(self, watch: Watch, survey: Survey, history: History) -> None:
        self._watch, self._survey, self._history = watch, survey, history
        self._attributes = dict(watch.attributes)
        self._starts = [holder.read() for holder in survey.holders]
        self.assignments: list[Assignment] = []
        self.arrays: list[jax.Array] = []

    def collect(self) -> None:
        for path, zone, read, state in self._survey.probes:
            if zone is not Zone.LIBRARY and read() != state:
                if zone is Zone.TRAINER or holds_tracer(
                    self._watch.host, [each.value for each in read() if hasattr(each, "value")]
                ):
                    raise _refuse(path)
                self._ignore(path)
        for index, holder in enumerate(self._survey.holders):
            if holder.zone is not Zone.LIBRARY:
                self._collect_from(index, holder)
        attributes = self._watch.attributes
        for name in self._attributes.keys() - attributes.keys():
            raise _refuse(f"self.{name}")
        for name, value in list(attributes.items()):
            if name in self._watch.assigned or self._attributes.get(name, _TRACED) is not value:
                self._assign(None, name, f"self.{name}", value, name in self._survey.names)

    def _collect_from(self, index: int, holder: Holder) -> None:
        start = self._starts[index] if index < len(self._starts) else holder.original
        current = holder.read()
        changed = {key: value for key, value in current.items() if start.get(key, _TRACED) is not value}
        resized = start.keys() - current.keys() or (holder.is_sequence and len(start) != len(current))
        if not changed and not resized:
            return
        path = (
            holder.path
            if resized or (holder.zone is Zone.OUTSIDE and holder.is_container)
            else holder.path_of(next(iter(changed)))
        )
        if holder.zone is Zone.OUTSIDE and not holds_tracer(self._watch.host, list(changed.values())):
            holder.original = {key: holder.original.get(key) for key in current} | changed
            self._ignore(path)
        if holder.zone is Zone.OUTSIDE or resized:
            raise _refuse(path)
        for key, value in changed.items():
            self._assign(index, key, holder.path_of(key), value, True)

    def _ignore(self, path: str) -> None:
        # A memo table or a count of traces. Should the step depend on it, two traces will differ.
        self._history.volatile.add(path)
        raise Restart

    def _assign(self, holder: int | None, key: Any, path: str, value: Any, is_read: bool) -> None:
        if path == "self.step":
            raise HookError("A step assigns self.step, which the trainer advances itself. Remove that line.")
        leaves, structure = jax.tree.flatten(value)
        constants = [_TRACED if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves]
        if holds_tracer(self._watch.host, constants):
            if is_read:
                raise HookError(
                    f"{path} carries arrays from one step to the next inside an object that JAX cannot "
                    "take apart. Use arrays, or a tuple, dict or registered pytree of them."
                )
            return self._assign(holder, key, path, None, is_read)
        is_number = is_read and isinstance(value, jax.core.Tracer) and value.weak_type and not value.ndim
        self.assignments.append(Assignment(holder, key, path, structure, constants, is_number, is_read))
        self.arrays += [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
