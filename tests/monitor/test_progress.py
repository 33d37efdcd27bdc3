import io
import mmap
import re
import time
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jflaxit.monitor import Performance, Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines that remain, each carriage return having let text be overwritten."""
        return [line.rpartition("\r")[2].strip() for line in self.getvalue().split("\n")]


def train(total_steps):
    progress = Progress(10)
    for epoch in (8, 9):
        progress.start_epoch(epoch, total_steps, done=2)
        time.sleep(0.11)  # tqdm redraws ten times a second.
        progress.advance(3, 192, {"CEP": np.float32(0.25)})
        progress.end_epoch({"ACC": 0.912345})
    progress.start_epoch(10, total_steps)
    progress.close()


def test_nothing_is_printed_without_a_terminal(capsys):
    train(10)
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.parametrize(
    "total_steps, live", [(10, r"50%.* left, .* samples/s CEP=0.25"), (None, "5 steps, .*CEP=0.25")]
)
def test_a_terminal_shows_live_figures_and_keeps_one_line_per_epoch(monkeypatch, total_steps, live):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    train(total_steps)
    assert re.search(live, terminal.getvalue())
    assert [line.partition("  [")[0] for line in terminal.screen()] == [
        "Epoch  8/10  ACC=0.9123",
        "Epoch  9/10  ACC=0.9123",
        "",
    ]


def test_performance_sees_this_process_grow_and_reads_each_device():
    accelerator = SimpleNamespace(platform="gpu", id=2, memory_stats=lambda: {"bytes_in_use": 2**29})
    performance = Performance([jax.devices("cpu")[0], accelerator])
    before = performance.configure
    held = np.frombuffer(mmap.mmap(-1, 2**27), np.uint8)  # The heap may have that much free already.
    held[:] = 1
    assert performance.configure["process_mem_GB"] - before["process_mem_GB"] > held.nbytes / 2**30 / 2
    assert before["gpu2_mem_used_GB"] == 0.5 and 0 < before["mem_used_GB"] < before["mem_total_GB"]
