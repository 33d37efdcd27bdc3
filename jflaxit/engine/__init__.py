"""Turns hooks that read and write a trainer's attributes into compiled steps. See docs/engine.md."""

from jflaxit.engine.engine import Engine
from jflaxit.engine.records import Emitted, Tag
from jflaxit.engine.watch import Watched

__all__ = ["Emitted", "Engine", "Tag", "Watched"]
