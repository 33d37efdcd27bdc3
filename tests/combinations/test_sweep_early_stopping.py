import re
from pathlib import Path

import pytest

from jflaxit.parallel import SupParallelTrainer

SCORES = [3, 2, 2.5, 2.25, 2.75, 0, 0]


def build(params):
    from tests.helpers import Classifier, classifier

    class Scripted(Classifier):
        writes_predictor = False

        def valid_epoch(self):
            print("validated", self.current_epoch)
            return {"LOSS": SCORES[self.current_epoch - 1]}

    print("built")
    return classifier(params["logdir"], Scripted, len(SCORES), patience=params["patience"])


@pytest.mark.extended
def test_a_run_that_stopped_early_reports_its_best_and_last_scores_and_is_skipped_on_a_rerun(tmp_path):
    def sweep():
        return SupParallelTrainer([{"task_id": 1, "patience": 3}], build, logdir=tmp_path).train()

    (row,), (again,) = sweep(), sweep()
    assert (row["current_epoch"], row["Best/LOSS"], row["Valid/LOSS"]) == (5, 2, 2.75)
    assert again == row
    output = Path(row["logdir"], "output.log").read_text()
    assert re.findall(r"validated (\d)", output) == list("12345") and output.count("built") == 1
