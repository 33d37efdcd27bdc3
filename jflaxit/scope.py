"""What models and optimizers share with the engine that runs them, without importing it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class Cell:
    """One piece of state that a step reads and replaces: a weight, a statistic, an optimizer's moments."""

    __slots__ = ("__weakref__", "private", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        # The value for as long as only the engine has seen it. Only then may its memory be reused.
        self.private: Any = None

    def share(self) -> Any:
        """The value, guaranteed to stay valid however long the caller keeps it."""
        self.private = None
        return self.value


class Scope(Protocol):
    """The part of a run that is under way. Models send their calls through it."""

    training: bool
    #: Cells may hold traced values, so nothing may be written through to the user's modules.
    traced: bool

    def call(self, model: Any, method: str, args: tuple, kwargs: dict) -> Any: ...

    def lend(self, model: Any) -> Any: ...


class TracedScope(Scope, Protocol):
    """It keeps the modes that hooks set."""

    def set_mode(self, model: Any, training: bool) -> None: ...

    def evaluating(self, model: Any) -> AbstractContextManager[None]: ...


_active: ContextVar[Any] = ContextVar("scope", default=None)


def active_scope() -> Scope | None:
    return _active.get()


def traced_scope() -> TracedScope | None:
    scope = _active.get()
    return scope if scope is not None and scope.traced else None


@contextmanager
def activate(scope: Scope | None) -> Iterator[None]:
    token = _active.set(scope)
    try:
        yield
    finally:
        _active.reset(token)
