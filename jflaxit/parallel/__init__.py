"""Sweeps: many runs, each in a process of its own. See docs/sweeps.md."""

from jflaxit.parallel.sweep import SupParallelTrainer, SweepError

__all__ = ["SupParallelTrainer", "SweepError"]
