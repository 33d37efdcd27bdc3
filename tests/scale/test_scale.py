import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from PIL import Image

from jflaxit.checkpoint import Store
from jflaxit.errors import ConfigError
from tests.helpers import assert_same, classifier, read_csv
from tests.scale.job import build, outcome

NAMES = ["classifier", "gan", "sharded", "plain"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def job(folder, names, devices, processes=1, **options):
    address = f"127.0.0.1:{free_port()}" if processes > 1 else None
    settings = {"folder": str(folder), "names": names, "devices": devices, "processes": processes, **options}
    with ExitStack() as stack:
        started = []
        for rank in range(processes):
            own = json.dumps(settings | {"rank": rank, "address": address})
            started.append(
                stack.enter_context(subprocess.Popen([sys.executable, "-m", "tests.scale.job", own]))
            )
            stack.callback(started[-1].kill)
        yield started


def results_of(folder, *args, **options):
    with job(folder, *args, **options) as processes:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    return [json.loads((folder / f"results{rank}.json").read_text()) for rank in range(len(processes))]


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    trainers = {name: build(name, tmp_path_factory.mktemp(name)) for name in NAMES[:2]}
    for trainer in trainers.values():
        trainer.train()
    return {name: outcome(trainers.get(name, trainers["classifier"])) for name in NAMES}


@pytest.mark.extended
def test_four_devices_train_and_validate_as_one_and_their_checkpoints_load_on_one(tmp_path, on_one_device):
    (results,) = results_of(tmp_path, [*NAMES, "share"], devices=4)
    assert results["devices"] == 4 and 0.25 <= results["share"] < 0.26
    for name in NAMES:
        assert_same(on_one_device[name], results[name], 1e-5)
    loaded = build("classifier", tmp_path / "sharded")
    loaded.train(resume=True)
    assert_same(results["sharded"], outcome(loaded))


@pytest.mark.extended
def test_two_processes_train_as_one_and_each_reads_its_shard(tmp_path, on_one_device):
    first, second = results_of(tmp_path, NAMES, devices=2, processes=2)
    assert first["devices"] == 4
    for name in NAMES:
        assert_same(on_one_device[name], first[name], 1e-5)
        assert first[name] == second[name]
    # In an epoch, each reads half of the two full batches, and all five samples of the short one.
    mine, theirs = first["classifier read"][:13], second["classifier read"][:13]
    assert len(first["classifier read"]) == 26 and mine[8:] == theirs[8:]
    assert sorted(mine + theirs[:8]) == list(range(21))
    assert list(read_csv(tmp_path / "classifier" / "Train.csv")["step"]) == [1, 2, 3, 4, 5, 6]


@pytest.mark.extended
def test_when_a_process_dies_the_other_stops_and_the_job_resumes_on_other_devices(tmp_path):
    options = {"samples": 400, "epochs": 6, "save_every": 0.1}
    store = Store(tmp_path / "sharded" / "checkpoint")
    for how in (signal.SIGKILL, signal.SIGTERM):
        earlier, deadline = store.names(), time.monotonic() + 120
        with job(tmp_path, ["sharded"], 1, processes=2, pause=0.005, **options) as (leader, follower):
            while store.names() == earlier:
                assert leader.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            follower.send_signal(how)
            assert follower.wait(120) == -how
            assert leader.wait(120) == (1 if how == signal.SIGKILL else -how)
    resumed, whole = (
        build("classifier", store.folder.parent, **options),
        build("classifier", tmp_path / "whole", **options),
    )
    assert not store.names()[-1].endswith("0006")
    resumed.train(resume=True), whole.train()
    assert_same(outcome(whole), outcome(resumed), 1e-5)
    assert list(read_csv(store.folder.parent / "Train.csv")["step"]) == list(range(1, 301))


@pytest.mark.extended
def test_the_example_finds_its_job_from_slurms_variables(tmp_path):
    for index in range(80):
        Image.new("RGB", (8, 8), (index + 160 * (index % 2),) * 3).save(tmp_path / f"{index}.png")
    (tmp_path / "t.csv").write_text("path,label\n" + "".join(f"{i}.png,{i % 2}\n" for i in range(80)))
    command = [sys.executable, "examples/multi_device.py", tmp_path / "t.csv", "--logdir", tmp_path / "log"]
    slurm = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 2, "STEP_NUM_TASKS": 2}
    with ExitStack() as stack:
        started, shared = (
            [],
            {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_PORT": str(free_port()), "PYTHONPATH": "."},
        )
        for rank in range(2):
            own = {
                f"SLURM_{key}": str(value)
                for key, value in (slurm | {"PROCID": rank, "LOCALID": rank}).items()
            }
            process = subprocess.Popen(
                [*command, "--size", "8", "--epochs", "25"], env=os.environ | shared | own
            )
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.wait(300) for process in started] == [0, 0]
    log = read_csv(tmp_path / "log" / "Valid.csv")
    assert log["step"][0] == 2 and log["ACC"][-1] == 1


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_a_process_that_has_not_joined_its_job_is_refused(tmp_path, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    with pytest.raises(ConfigError, match=r"one of 4 processes.*distributed\.initialize\(\)"):
        classifier(tmp_path).dist_train()
