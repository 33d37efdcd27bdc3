import os
import subprocess
import sys

import jax.numpy as jnp
import pytest
from flax import nnx
from typer.testing import CliRunner

from jflaxit import Model
from jflaxit.cli import app
from jflaxit.trainer import ClassificationTrainer
from jflaxit.trainer.instances import FashionClassTrainer
from jflaxit.trainer.instances.fashion_classification import SimpleModel
from jflaxit.trainer.instances.launch import choose_logdir
from tests.helpers import read_csv

CHECK_IMPORTS = """
import sys
from jflaxit.cli import app
app(sys.argv[1:], standalone_mode=False)
print("imported:", *(name for name in ("jax", "torch", "tensorflow") if name in sys.modules))
"""


def jflaxit(*arguments, cwd):
    command = [sys.executable, "-c", CHECK_IMPORTS, *arguments]
    # A convolutional network trains for longer than it compiles, so it gets optimized code.
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=True)


@pytest.mark.extended
def test_the_sample_run_learns_resumes_and_is_not_overwritten(tmp_path):
    done = jflaxit("run", "fashion-class", "--sample", "--epochs", "2", cwd=tmp_path)
    (logdir,) = tmp_path.glob("log/*")
    assert f"tensorboard --logdir log/{logdir.name}\nimported: jax\n" in done.stdout and done.stderr == ""
    assert read_csv(logdir / "Valid.csv")["ACC"][-1] > 0.7
    assert list(logdir.glob("plots/Valid/mistakes/*.png"))

    again = ["run", "fashion-class", "--sample", "--epochs", "2", "--logdir", str(logdir)]
    refused, resumed = CliRunner().invoke(app, again), CliRunner().invoke(app, [*again, "--resume"])
    assert refused.exit_code == 1 and "--overwrite" in refused.output and refused.output.count("Error") == 1
    assert resumed.exit_code == 0 and "from step" in resumed.output
    assert list(read_csv(logdir / "Valid.csv")["current_epoch"]) == [1, 2]


def test_help_does_not_wait_for_jax(tmp_path):
    output = jflaxit("run", "--help", cwd=tmp_path).stdout
    assert "--sample" in output and output.endswith("imported:\n")


def test_each_run_gets_a_new_logdir_and_a_resume_the_newest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = []
    for _ in range(3):
        made.append(choose_logdir(None, "fashion-class", resume=False))
        made[-1].mkdir(parents=True)
    assert choose_logdir(None, "fashion-class", resume=True) == made[-1]
    assert not choose_logdir(None, "fashion-gan", resume=True).exists()


def test_the_instance_overrides_only_the_two_hooks():
    inherited = set(dir(ClassificationTrainer))
    own = {name for name, value in vars(FashionClassTrainer).items() if callable(value) and name in inherited}
    assert own == {"compute_loss", "compute_valid"}


def test_the_simple_model_has_the_size_of_jdits():
    net = Model(SimpleModel(32, rngs=nnx.Rngs(0)), verbose=False)
    assert net.num_params == 320 + 32_832 + 131_200 + 524_544 + 40_970
    assert net(jnp.zeros((2, 32, 32, 1))).shape == (2, 10)


@pytest.mark.extended
def test_a_cache_of_compiled_programs_changes_no_result_even_when_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "rows.csv").write_text("x,label\n" + "".join(f"{x},{'ab'[x > 9]}\n" for x in range(20)))
    jflaxit("fit", "rows.csv", "--epochs", "2", "--logdir", "first", cwd=tmp_path)
    entries = sorted(tmp_path.glob("cache/jflaxit/compiled-*/*"))
    assert len(entries) > 2
    entries[0].write_bytes(entries[0].read_bytes()[:100])
    assert jflaxit("fit", "rows.csv", "--epochs", "2", "--logdir", "second", cwd=tmp_path).stderr == ""
    assert (tmp_path / "first/Train.csv").read_text() == (tmp_path / "second/Train.csv").read_text()
