"""Update rules with their learning-rate schedule."""

from jflaxit.optimizer.optimizer import Optimizer

__all__ = ["Optimizer"]
