"""A run's TensorBoard event files.

Records are written in the calling thread. tensorboardX's own writer uses a background thread, which
dies silently on a full disk and then blocks the run for ever.
"""

import os
import struct
import time
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from jflaxit.logdir import RunFolder, append
from jflaxit.monitor import summaries

_PREFIX = "events.out.tfevents."


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + _checksum(packed)


# Scalar events of one run have a handful of lengths, and there are millions of them.
_scalar_header = cache(_header)


def _record(**fields: Any) -> bytes:
    data = summaries.tensorboardx().writer.Event(wall_time=time.time(), **fields).SerializeToString()
    return _header(len(data)) + data + _checksum(data)


class EventLog:
    """Appends to the run's newest event file, and keeps the page of shared charts up to date."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path: Path | None = None
        self._series: list[tuple[str, str]] = []
        self._last_time: dict[str, float] = {}
        self._restarted = False
        self.last_step = 0

    def add(self, step: int, items: Iterable[Any]) -> None:
        """Write summaries for one step."""
        append(self._file(), b"".join(_record(step=int(step), summary=item) for item in items))
        self.last_step = max(self.last_step, int(step))

    def add_scalars(
        self, tag: str, steps: np.ndarray, columns: Mapping[str, np.ndarray], chart: bool
    ) -> None:
        """Write one event per step that holds the value of every column."""
        path = self._file()
        event = summaries.tensorboardx().writer.Event()
        slots = [event.summary.value.add(tag=f"{tag}/{key}") for key in columns]
        rows = np.stack([column.astype(np.float64) for column in columns.values()], axis=1).tolist()
        # The steps of a bulk call ran since the call before; this keeps TensorBoard's time axes smooth.
        now = time.time()
        span = (now - self._last_time.get(tag, now)) / len(rows)
        wall_time, records = now - span * len(rows), []
        for step, row in zip(steps.tolist(), rows, strict=True):
            event.wall_time = wall_time = wall_time + span
            event.step = step
            for slot, number in zip(slots, row, strict=True):
                slot.simple_value = number
            data = event.SerializeToString()
            records.append(_scalar_header(len(data)) + data + _checksum(data))
        new = [(tag, key) for key in columns if chart and (tag, key) not in self._series]
        if new:
            records.append(_record(summary=summaries.layout(self._series + new)))
        append(path, b"".join(records))
        self._series += new
        self._last_time[tag] = now
        self.last_step = max(self.last_step, int(steps.max()))

    def curves(self) -> set[str]:
        return {f"{tag}/{key}" for tag, key in self._series}

    def close(self) -> None:
        self._last_time.clear()

    def position(self) -> dict[str, Any]:
        return {
            "sizes": {path.name: path.stat().st_size for path in self._files()},
            "series": [list(pair) for pair in self._series],
            "last_step": self.last_step,
        }

    def rewind(self, position: Mapping[str, Any]) -> None:
        """Cut the files back. What follows goes to a new one: an open TensorBoard has read past the cut."""
        for path in self._files():
            size = position["sizes"].get(path.name)
            if size is not None and size < path.stat().st_size:
                os.truncate(path, size)
        self.close()
        self._path, self._restarted = None, True
        self._series = [(tag, key) for tag, key in position["series"]]
        self.last_step = position["last_step"]

    def _files(self) -> list[Path]:
        """The run's event files. Without any, the folder is new or was cleared, and so is this log."""
        files = list(self._folder.claimed(_PREFIX))
        if not files:
            self._series, self.last_step = [], 0
        return files

    def _file(self) -> Path:
        if self._path is not None and self._path.exists():
            return self._path
        earlier = self._files()
        # Readers take the files in the order of their names, which must hold even if the clock went back.
        stamps = [int(path.name.removeprefix(_PREFIX).partition(".")[0]) + 1 for path in earlier]
        path = self._folder.claim(f"{_PREFIX}{max([time.time_ns(), *stamps]):019d}.jflaxit")
        records = _record(file_version="brain.Event:2")
        if self._restarted or not earlier:
            # At a start mark, an open TensorBoard forgets what it has read from that step on.
            records += _record(step=self.last_step + 1 if earlier else 0, session_log={"status": "START"})
        append(path, records)
        self._path, self._restarted = path, False
        return path
