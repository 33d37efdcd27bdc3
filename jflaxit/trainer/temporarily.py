"""Changes to an object that end with a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def temporarily(owner: Any, /, **attributes: Any) -> Iterator[None]:
    """Set attributes, past any `__setattr__`. Afterwards all of the object's are as before, others too."""
    held = vars(owner)
    before = dict(held)
    held.update(attributes)
    try:
        yield
    finally:
        held.clear()
        held.update(before)
