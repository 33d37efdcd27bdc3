"""Turns hooks that read and write a trainer's attributes into compiled steps. See docs/engine.md."""

from jflaxit.engine.engine import Engine
from jflaxit.engine.records import Emitted, Tag
from jflaxit.engine.watch import Watched
from jflaxit.fastcpu import keep_freed_memory

# Now, because it only reaches the threads that XLA has not started yet.
keep_freed_memory()

__all__ = ["Emitted", "Engine", "Tag", "Watched"]
