"""The trainer templates. Subclass one and write its hooks."""

from jflaxit.trainer.base import SupTrainer
from jflaxit.trainer.gan import GenerateGanTrainer, Pix2pixGanTrainer, SupGanTrainer
from jflaxit.trainer.single import (
    AutoEncoderTrainer,
    ClassificationTrainer,
    FineTuneTrainer,
    SupSingleModelTrainer,
)

__all__ = [
    "AutoEncoderTrainer",
    "ClassificationTrainer",
    "FineTuneTrainer",
    "GenerateGanTrainer",
    "Pix2pixGanTrainer",
    "SupGanTrainer",
    "SupSingleModelTrainer",
    "SupTrainer",
]
