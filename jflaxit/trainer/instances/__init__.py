"""Ready trainers, each a short file to copy: a network, a few hooks and a starter."""

from jflaxit.trainer.instances.cifar_pix2pix import CifarPix2pixGanTrainer, start_cifarPix2pixGanTrainer
from jflaxit.trainer.instances.fashion_autoencoder import (
    FashionAutoEncoderTrainer,
    start_fashionAutoencoderTrainer,
)
from jflaxit.trainer.instances.fashion_classification import FashionClassTrainer, start_fashionClassTrainer
from jflaxit.trainer.instances.fashion_gan import FashionGenerateGanTrainer, start_fashionGenerateGanTrainer
from jflaxit.trainer.instances.fashion_sweep import start_fashionClassParallelTrainer
from jflaxit.trainer.instances.fit import FitClassTrainer, FitFineTuneTrainer, FitRegressionTrainer, start_fit

__all__ = [
    "CifarPix2pixGanTrainer",
    "FashionAutoEncoderTrainer",
    "FashionClassTrainer",
    "FashionGenerateGanTrainer",
    "FitClassTrainer",
    "FitFineTuneTrainer",
    "FitRegressionTrainer",
    "start_cifarPix2pixGanTrainer",
    "start_fashionAutoencoderTrainer",
    "start_fashionClassParallelTrainer",
    "start_fashionClassTrainer",
    "start_fashionGenerateGanTrainer",
    "start_fit",
]
