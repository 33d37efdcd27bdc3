"""`trainer.predict`, `trainer.evaluate` and the report of `test`."""

import csv

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import ConfigError, DataError
from tests.helpers import assert_same, blobs, classifier, compilations, weights

X, Y = blobs(45, seed=3)


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    def spoil(batch, key):
        return batch[0] + 1, batch[1]

    data = DataLoadersFactory.from_datasets(
        blobs(20), test=(X, Y), batch_size=15, drop_last=True, augment=spoil, class_names=["=a", "b", "c"]
    )
    made = classifier(tmp_path_factory.mktemp("run"), epochs=1, data=data)
    made.train()
    return made


def test_the_report_of_each_class_equals_scikit_learns_and_is_logged(trainer):
    predicted = trainer.net(X).argmax(-1)
    report = trainer.evaluate((X, Y))
    expected = precision_recall_fscore_support(Y, predicted, average=None, zero_division=0)
    assert 0 < report["ACC"] == pytest.approx((predicted == Y).mean()) and report["ACC"] < 1
    with open(trainer.logdir / "Test_classes.csv") as file:
        logged = list(csv.DictReader(file))
    assert [row["class"] for row in logged] == ["'=a", "b", "c"]
    for key, column in zip(["precision", "recall", "f1", "support"], expected, strict=True):
        assert [row[key] for row in report.classes.values()] == pytest.approx(column)
        assert [float(row[key]) for row in logged] == pytest.approx(column)
    assert report.macro["f1"] == pytest.approx(expected[2].mean())
    assert f"{expected[1][2]:.3f}" in str(report).splitlines()[4]


def test_the_training_loader_is_predicted_whole_in_order_and_unaugmented(trainer):
    loader, before = trainer.datasets.loader_train, weights(trainer.net)
    position = loader.state_dict()
    np.testing.assert_allclose(trainer.predict(loader), trainer.net(blobs(20)[0]), atol=1e-5)
    assert loader.state_dict() == position and loader.drop_last
    assert_same(before, weights(trainer.net))


def test_a_second_prediction_compiles_nothing_and_sees_new_weights(trainer):
    first, bias = trainer.predict(X), trainer.net.module.head.bias
    saved = bias[...]
    bias[...] = saved + 1
    with compilations() as compiled:
        second = trainer.predict(X)
    bias[...] = saved
    np.testing.assert_allclose(second, first + 1, atol=1e-5)
    assert not compiled


def test_what_is_not_data_is_refused(trainer):
    with pytest.raises(ConfigError, match="one split"):
        trainer.evaluate(trainer.datasets)
    with pytest.raises(DataError, match="None"):
        trainer.predict(trainer.datasets.loader_valid)
