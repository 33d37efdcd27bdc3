"""Memory and device use."""

from collections.abc import Sequence
from typing import Any

_DEVICE_FIGURES = {
    "bytes_in_use": "mem_used_GB",
    "peak_bytes_in_use": "mem_peak_GB",
    "bytes_limit": "mem_total_GB",
}


def _gigabytes(size: int) -> float:
    return round(size / 2**30, 3)


class Performance:
    """Reads the memory use of the machine, this process and `devices` (JAX devices)."""

    def __init__(self, devices: Sequence[Any] = ()) -> None:
        import psutil

        self.devices = tuple(devices)
        self._process = psutil.Process()
        self._process.cpu_percent()  # Starts the first interval.

    @property
    def configure(self) -> dict[str, float]:
        """The figures now. `process_cpu_percent` covers the time since the last reading; one core is 100."""
        import psutil

        memory = psutil.virtual_memory()
        figures = {
            "mem_total_GB": _gigabytes(memory.total),
            "mem_used_GB": _gigabytes(memory.total - memory.available),
            "mem_percent": memory.percent,
            "process_mem_GB": _gigabytes(self._process.memory_info().rss),
            "process_cpu_percent": self._process.cpu_percent(),
        }
        for device in self.devices:
            statistics = device.memory_stats() or {}  # A CPU has none.
            for source, name in _DEVICE_FIGURES.items():
                if source in statistics:
                    figures[f"{device.platform}{device.id}_{name}"] = _gigabytes(statistics[source])
        return figures
