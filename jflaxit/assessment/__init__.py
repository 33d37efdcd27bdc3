"""How close two sets of images are: FID and KID."""

from jflaxit.assessment.extractors import FeatureExtractor, InceptionExtractor
from jflaxit.assessment.scores import FID_score, KID_score, Score, feature_statistics
from jflaxit.assessment.statistics import FeatureStatistics

__all__ = [
    "FID_score",
    "FeatureExtractor",
    "FeatureStatistics",
    "InceptionExtractor",
    "KID_score",
    "Score",
    "feature_statistics",
]
