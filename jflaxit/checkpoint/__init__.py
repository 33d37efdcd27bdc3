"""Whole-run checkpoints: what goes into one, and how it is kept on disk. See docs/resume.md."""

from jflaxit.checkpoint.snapshot import Snapshot
from jflaxit.checkpoint.store import Store

__all__ = ["Snapshot", "Store"]
