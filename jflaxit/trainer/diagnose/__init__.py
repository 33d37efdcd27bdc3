"""Trial runs that leave a trainer as it was: `debug()` and the learning-rate finder."""

from jflaxit.trainer.diagnose.debug import Finding, Report, debug
from jflaxit.trainer.diagnose.rate_finder import RateCurve, find_lr

__all__ = ["Finding", "RateCurve", "Report", "debug", "find_lr"]
