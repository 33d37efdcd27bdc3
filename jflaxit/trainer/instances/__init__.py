"""Ready trainers, each a short file to copy: a network, a few hooks and a starter."""

from jflaxit.trainer.instances.fashion_classification import FashionClassTrainer, start_fashionClassTrainer

__all__ = ["FashionClassTrainer", "start_fashionClassTrainer"]
