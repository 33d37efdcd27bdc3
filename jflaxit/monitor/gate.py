"""Lets the owner of a log put off or drop what is written to it."""

import functools
from collections.abc import Callable
from typing import Any, cast

from jflaxit.language import signature_of


class Gate:
    def __init__(self) -> None:
        self._waiting: list[Callable[[], Any]] | None = None
        self.is_muted = False

    def hold(self) -> None:
        self._waiting = []

    def open(self, write_held: bool) -> None:
        waiting, self._waiting = self._waiting or [], None
        for write in waiting if write_held else ():
            write()

    def mute(self) -> None:
        self.is_muted, self._waiting = True, None

    def admit(self, write: functools.partial) -> Any:
        if self._waiting is None:
            return None if self.is_muted else write()
        # A wrong argument is reported now, while the traceback shows the line that passed it.
        signature_of(write.func).bind(*write.args, **write.keywords)
        return self._waiting.append(write)


def gated[Method: Callable](method: Method) -> Method:
    """For a method that writes, of an object with a `gate`."""

    @functools.wraps(method)
    def through_the_gate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.gate.admit(functools.partial(method, self, *args, **kwargs))

    return cast(Method, through_the_gate)
