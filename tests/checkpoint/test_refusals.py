"""Ways of going on with a run that would lose files or give another result than the program asks for."""

import shutil

import numpy as np
import pytest

from jflaxit.errors import CheckpointError, ConfigError, LogdirError
from jflaxit.monitor import Loger, Watcher
from tests.helpers import classifier, read_csv


@pytest.fixture
def finished(tmp_path):
    classifier(tmp_path / "run", valid=True).train()
    return tmp_path / "run"


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def assert_refused(trainer, folder, error, message, **options):
    before = files(folder)
    with pytest.raises(error, match=message):
        trainer.train(**options)
    assert files(folder) == before


def test_the_first_of_two_stages_does_not_load_the_second(finished):
    assert_refused(
        classifier(finished, epochs=1), finished, CheckpointError, "epoch 2, but nepochs is 1", resume=True
    )


def test_a_run_whose_checkpoints_were_removed_is_not_started_anew(finished):
    shutil.rmtree(finished / "checkpoint")
    assert_refused(classifier(finished), finished, LogdirError, "have been removed", resume=True)
    assert len(classifier(finished).train(overwrite=True)["Train"]["CEP"]) == 2


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_a_copy_without_the_hidden_folder_is_left_as_it_is(finished, option):
    shutil.rmtree(finished / ".jflaxit")
    assert_refused(classifier(finished), finished, LogdirError, "hidden folder", **{option: True})


def test_assigning_another_logdir_does_not_overwrite_the_first(finished, tmp_path):
    trainer = classifier(finished)
    trainer.logdir = tmp_path / "other"
    assert_refused(trainer, finished, ConfigError, "cannot move to", overwrite=True)


def test_a_resume_does_not_undo_load_best(finished):
    trainer = classifier(finished, epochs=3, valid=True)
    trainer.load_best()
    assert_refused(trainer, finished, CheckpointError, "would replace the weights", resume=True)


def test_the_best_by_one_metric_does_not_pass_for_the_best_by_another(finished):
    with pytest.raises(CheckpointError, match="by ACC, not by CEP"):
        classifier(finished, valid=True, monitor="CEP").load_best()
    with pytest.warns(match="By the min of CEP, it is chosen among those from 3 on"):
        classifier(finished, epochs=3, valid=True, monitor="CEP").train(resume=True)


def test_what_was_added_to_a_finished_run_outlasts_its_reruns(finished):
    Loger(finished).write(6, 2, {"F1": 0.5}, "External")
    Watcher(finished).image(np.zeros((4, 8, 8, 3)), 6, "figure")
    for epochs in (2, 3):
        classifier(finished, epochs=epochs, valid=True).train(resume=True)
        assert read_csv(finished / "External.csv")["F1"] == [0.5] and any(finished.glob("plots/figure/*.png"))
