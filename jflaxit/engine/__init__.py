"""Turns hooks that read and write a trainer's attributes into compiled steps. See docs/engine.md."""

from jflaxit.engine.batches import Batch
from jflaxit.engine.engine import Engine
from jflaxit.engine.frozen import restored_afterwards, trace_frozen
from jflaxit.engine.pairing import paired
from jflaxit.engine.precision import PRECISIONS
from jflaxit.engine.records import Emitted, Tag, call_loss_hook
from jflaxit.engine.values import Same, content_of, is_ours, is_users_object
from jflaxit.engine.watch import Watched

__all__ = [
    "PRECISIONS",
    "Batch",
    "Emitted",
    "Engine",
    "Same",
    "Tag",
    "Watched",
    "call_loss_hook",
    "content_of",
    "is_ours",
    "is_users_object",
    "paired",
    "restored_afterwards",
    "trace_frozen",
]
