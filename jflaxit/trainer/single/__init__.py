"""Templates with one network and one optimizer."""

from jflaxit.trainer.single.autoencoder import AutoEncoderTrainer
from jflaxit.trainer.single.classification import ClassificationTrainer
from jflaxit.trainer.single.finetune import FineTuneTrainer
from jflaxit.trainer.single.sup_single import SupSingleModelTrainer

__all__ = ["AutoEncoderTrainer", "ClassificationTrainer", "FineTuneTrainer", "SupSingleModelTrainer"]
