"""Compiled augmentations of whole batches, for a dataset's `augment=` or a trainer's hook."""

from jflaxit.dataset.augment.base import Augmentation, Compose
from jflaxit.dataset.augment.geometry import CenterCrop, RandomCrop, RandomFlip, RandomShift, Resize
from jflaxit.dataset.augment.values import ColorJitter, MixUp, Normalize, Rescale
from jflaxit.dataset.augment.warp import RandomRotation, RandomShear, RandomZoom

__all__ = [
    "Augmentation",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "MixUp",
    "Normalize",
    "RandomCrop",
    "RandomFlip",
    "RandomRotation",
    "RandomShear",
    "RandomShift",
    "RandomZoom",
    "Rescale",
    "Resize",
]
