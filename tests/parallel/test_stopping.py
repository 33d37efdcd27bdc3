"""Real signals to a script that has no `if __name__ == "__main__"`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.parallel.functions import read_table, wait_for

SCRIPT = """
import signal, subprocess, sys, time
from pathlib import Path
from jflaxit.parallel import SupParallelTrainer

signal.signal(signal.SIGINT, signal.default_int_handler)

def train(params):
    subprocess.Popen(["sleep", "100"])
    try:
        Path("started").touch()
        time.sleep(100)
    except KeyboardInterrupt:
        Path("saving").touch()
        time.sleep(float(sys.argv[1]))
        Path("saved").touch()

SupParallelTrainer([{"task_id": 1, "x": 1}, {"task_id": 1, "x": 2}], train).train()
"""


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running_sweep(seconds_to_save):
    """On leaving, every process of the sweep must end."""
    Path("sweep.py").write_text(SCRIPT)
    command = [sys.executable, "sweep.py", str(seconds_to_save)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    sweep = psutil.Popen(command, env=environment, start_new_session=True, stderr=subprocess.DEVNULL)
    family = [sweep]
    try:
        wait_for(Path("started").exists)
        family += sweep.children(recursive=True)
        assert len(family) == 3
        yield sweep
        wait_for(lambda: not any(map(is_alive, family)), 20)
    finally:
        for process in filter(is_alive, family):
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.extended)])
def test_a_signal_lets_the_run_save_and_starts_no_other(number):
    with running_sweep(0.2) as sweep:
        os.killpg(sweep.pid, number)
        assert sweep.wait(20) == -number and Path("saved").exists()
    assert [row["status"] for row in read_table()] == ["interrupted", "pending"]


def test_a_second_ctrl_c_does_not_wait():
    with running_sweep(100) as sweep:
        os.killpg(sweep.pid, signal.SIGINT)
        wait_for(Path("saving").exists)
        os.killpg(sweep.pid, signal.SIGINT)
        assert sweep.wait(20) == -signal.SIGINT
    assert read_table()[0]["status"] == "interrupted" and not Path("saved").exists()


def test_the_runs_of_a_killed_sweep_save_and_end():
    with running_sweep(0) as sweep:
        sweep.kill()
        sweep.wait()
    assert Path("saved").exists()
