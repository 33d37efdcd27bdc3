"""Real processes, killed at random moments. JFLAXIT_TEST_KILLS sets how many times each is killed."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jflaxit.checkpoint import Store
from tests.helpers import assert_same

KILLS = int(os.environ.get("JFLAXIT_TEST_KILLS", 2))
EPOCHS = KILLS + 3


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, f"the run ended before it was killed: {process.stderr.read()}"
        assert time.monotonic() < deadline
        time.sleep(0.001)


def last_checkpoint(logdir):
    store = Store(logdir / "checkpoint")
    return store.read(store.names()[-1])


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["classifier", "gan"])
def test_a_killed_and_resumed_run_ends_as_an_uninterrupted_one(tmp_path, monkeypatch, kind):
    monkeypatch.delenv("XLA_FLAGS")  # The bits must agree in the code that users get.
    # A kill may leave half a file in a cache. The classifier has none, so that each process compiles anew.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", str(kind == "gan"))
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    command = [sys.executable, "-m", "tests.checkpoint.killable", kind, str(killed), str(EPOCHS)]
    store, chance, torn = Store(killed / "checkpoint"), random.Random(0), 0
    for number in range(KILLS):
        earlier = set(store.names())
        with subprocess.Popen([*command, "slowly"], stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda earlier=earlier: set(store.names()) - earlier, process)
                time.sleep(chance.uniform(0, 0.25))
                if number % 3 == 0 or number % 6 == 1:
                    wait_for(lambda: list(store.folder.glob("*.unfinished*")), process)
                how = signal.SIGTERM if number % 3 == 1 else signal.SIGKILL
                process.send_signal(how)
                assert process.wait(60) == -how
                assert ("Saved at step" in process.stderr.read()) == (how == signal.SIGTERM)
            finally:
                process.kill()
        torn += bool(list(store.folder.glob("*.unfinished*")))
    print(f"{kind}: {KILLS} kills, of which {torn} left an unfinished checkpoint")
    subprocess.run(command, check=True)
    subprocess.run([*command[:-2], str(whole), str(EPOCHS)], check=True)

    ours, theirs = last_checkpoint(killed), last_checkpoint(whole)
    assert_same(*({k: v for k, v in each.arrays.items() if ":" not in k} for each in (ours, theirs)))
    assert all(str(ours.state[key]) == str(theirs.state[key]) for key in ("step", "history", "best"))
    tables = sorted(path.name for path in whole.glob("*.csv") if path.name != "performance.csv")
    assert len(tables) >= 6
    for name in tables:
        assert (killed / name).read_bytes() == (whole / name).read_bytes(), name
    tag = "Train/CEP" if kind == "classifier" else "Train_D/LOSS_D"
    points = EventAccumulator(str(killed), size_guidance={"scalars": 0}).Reload().Scalars(tag)
    assert [point.step for point in points] == list(range(1, 150 * EPOCHS + 1))
    assert not list(store.folder.glob("*.unfinished*"))
