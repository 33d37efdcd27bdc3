"""A trained model in use: load it from a logdir, without its code, and give it raw inputs."""

from jflaxit.predict.predictions import Predictions
from jflaxit.predict.predictor import Predictor

__all__ = ["Predictions", "Predictor"]
