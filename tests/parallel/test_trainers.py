import os
import re
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jflaxit.cli import app
from jflaxit.parallel import SupParallelTrainer, SweepError
from tests.parallel.functions import hparams_page, read_table


def build(params):
    from jflaxit.dataset import DataLoadersFactory
    from tests.helpers import Classifier, blobs, classifier

    class Stoppable(Classifier):
        def _check_point(self):
            print("epoch", self.current_epoch)
            if self.current_epoch == 2 and Path("stop").exists():
                Path("stop").unlink()
                os.kill(os.getpid(), signal.SIGTERM)

    data = DataLoadersFactory.from_datasets(blobs(), blobs(8, 1), blobs(8, 2), batch_size=8)
    options = {"monitor": "CEP", "patience": params["patience"], "min_delta": 10}
    return classifier(params["logdir"], Stoppable, 5, data=data, opt={"lr": params["lr"]}, **options)


def train_or_return(params):
    trainer = build(params)
    if params["by_itself"]:
        trainer.train()
    return trainer


@pytest.mark.extended
def test_trainers_resume_stop_early_and_show_the_swept_parameters():
    sets = [
        {"task_id": 1, "lr": 0.1, "patience": 9, "by_itself": True},
        {"task_id": 1, "lr": 0.2, "patience": 2, "by_itself": False},
    ]
    Path("stop").touch()
    with pytest.raises(SweepError, match="stopped from outside"):
        SupParallelTrainer(sets, train_or_return).train()
    resumed, early = SupParallelTrainer(sets, train_or_return).train()

    whole = build(sets[0] | {"logdir": "whole"}).train()
    output = Path(resumed["logdir"], "output.log").read_text()
    assert "Saved at step 6" in output and re.findall(r"epoch (\d)", output) == list("12345")
    assert resumed["Valid/CEP"] == pytest.approx(whole["Valid"]["CEP"][-1], abs=1e-6)
    assert resumed["Best/CEP"] == pytest.approx(min(whole["Valid"]["CEP"]), abs=1e-6)
    assert (resumed["current_epoch"], early["current_epoch"]) == (5, 3)

    columns, rows = hparams_page("plog")
    assert set(columns) == {"lr", "patience", "by_itself", "task_id"} and len(rows) == 2
    for params, result in zip(sets, [resumed, early], strict=True):
        (test,) = read_table(Path(result["logdir"], "Test.csv"))
        assert result["Test/CEP"] == float(test["CEP"])
        expected = params | {key: result[key] for key in ("Best/CEP", "Valid/ACC", "Test/CEP")}
        assert {key: rows[Path(result["logdir"]).name][key] for key in expected} == pytest.approx(expected)


def test_a_trainer_outside_its_logdir_is_refused_and_one_below_it_gives_the_results():
    def train(params):
        logdir = params["logdir"] + "/fit" if params["is_below"] else "shared"
        history = build({"logdir": logdir, "patience": 9, "lr": 0.1}).train(resume=True)
        return {"fit": history, "copy": {"CEP": list(history["Valid"]["CEP"])}, "folds": {"ACC": [0.5, 0.25]}}

    with pytest.raises(SweepError, match=r'Give it params\["logdir"\]') as caught:
        SupParallelTrainer([{"task_id": 1, "is_below": flag} for flag in (False, True)], train).train()
    below = caught.value.results[1]
    assert below["fit/Valid/CEP"] == below["copy/CEP"] == below["Valid/CEP"] > 0
    assert below["folds/ACC"] == "[0.5, 0.25]"


@pytest.mark.extended
def test_a_run_has_the_jax_settings_of_the_program():
    import jax

    earlier = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        sweep = SupParallelTrainer([{"task_id": 1}], lambda params: {"x64": os.environ["JAX_ENABLE_X64"]})
        assert sweep.train()[0]["x64"] == "True"
    finally:
        jax.config.update("jax_enable_x64", earlier)


@pytest.mark.extended
def test_the_command_sweeps_and_names_the_best_run(monkeypatch):
    from jflaxit.trainer.instances import fashion_sweep

    monkeypatch.setattr(fashion_sweep, "GRID", [{"task_id": 1, "width": 4, "lr": 0.01}])
    done = CliRunner().invoke(app, ["run", "fashion-sweep", "--sample", "--epochs", "1"])
    assert done.exit_code == 0, done.output
    (row,) = read_table(*Path().glob("log/fashion-sweep-*/results.csv"))
    assert float(row["Best/ACC"]) > 0.3 and f"Best: {row['logdir']}" in done.output
    again = CliRunner().invoke(app, ["run", "fashion-sweep", "--sample", "--epochs", "1", "--resume"])
    assert again.exit_code == 0 and "1 finished before" in again.output
