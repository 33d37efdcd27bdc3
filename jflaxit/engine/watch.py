"""Notes which of a trainer's attributes its hooks read and assign."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jflaxit.engine.survey import Survey

_watch: ContextVar[Watch | None] = ContextVar("watch", default=None)


class Watched:
    """Base class of an object whose methods the engine compiles."""

    #: The number of training steps begun. Hooks read it; the engine advances it.
    step: int
    seed: int
    jit: bool
    fast_cpu: bool
    precision: str
    shard_weights: bool
    #: Attributes that act on the outside world, which a compiled step would do only once.
    _outside_only: tuple[str, ...] = ()
    #: Attributes that someone waits to see assigned. An assignment removes the name.
    _awaited: set[str]

    def __getattribute__(self, name: str) -> Any:
        watch = _watch.get()
        if watch is not None and watch.host is self:
            watch.read(name)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        watch = _watch.get()
        if watch is not None and watch.host is self:
            watch.assigned[name] = None
        elif awaited := object.__getattribute__(self, "__dict__").get("_awaited"):
            awaited.discard(name)
        object.__setattr__(self, name, value)


class Watch:
    def __init__(self, host: Watched, survey: Survey, on_discovery: Callable[[str], None]) -> None:
        """`on_discovery` is called just after an attribute that is read has been added to the survey."""
        self.host, self._survey, self._on_discovery = host, survey, on_discovery
        self.attributes: dict[str, Any] = object.__getattribute__(host, "__dict__")
        self.assigned: dict[str, None] = {}

    def read(self, name: str) -> None:
        for each in list(self.attributes) if name == "__dict__" else [name]:
            if each not in self._survey.names and each not in self.assigned and each[:2] != "__":
                with watching(None):
                    self._survey.add_attribute(each)
                    self._on_discovery(each)


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)
