import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jflaxit import Predictor
from tests.combinations.averaging_job import CASE, INPUTS
from tests.combinations.runs import build, state
from tests.helpers import assert_same


@pytest.mark.extended
def test_sharded_averages_survive_a_resume_and_are_what_is_saved_and_exported(tmp_path):
    command = [sys.executable, "-m", "tests.combinations.averaging_job", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    with np.load(tmp_path / "results.npz") as file:
        results = dict(file)
    outputs, shard = results.pop("outputs"), results.pop("shard")
    assert shard.shape == (4, 8)

    alone = build(CASE, tmp_path / "alone")
    alone.train()
    expected = state(alone)
    assert_same(expected, results, 1e-5)
    kernel = load_file(tmp_path / "weights.safetensors")["body.kernel"]
    np.testing.assert_allclose(kernel, alone.opt.averages["body.kernel"].value, atol=1e-5)
    assert abs(kernel - expected["net/weights/body.kernel"]).max() > 1e-3
    for found in outputs, Predictor(tmp_path / "run")(INPUTS):
        np.testing.assert_allclose(found, alone.predict(INPUTS), atol=1e-5)
