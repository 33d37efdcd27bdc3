"""What goes on around a trainer's loop: the logdir, logs, checkpoints, the best score and interruptions."""

from jflaxit.trainer.run.run import Run

__all__ = ["Run"]
