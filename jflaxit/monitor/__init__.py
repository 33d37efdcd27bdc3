"""What a run shows of itself: TensorBoard events, CSV files, resource use and progress bars."""

from jflaxit.monitor.loger import Loger
from jflaxit.monitor.performance import Performance
from jflaxit.monitor.plots import line_plot
from jflaxit.monitor.progress import Progress
from jflaxit.monitor.watcher import Watcher

__all__ = ["Loger", "Performance", "Progress", "Watcher", "line_plot"]
