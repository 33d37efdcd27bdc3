"""`trainer.predict`, `trainer.evaluate` and the report of `test`."""

import csv

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from jflaxit import Predictor
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.augment import RandomFlip, Rescale
from jflaxit.errors import ConfigError, DataError
from tests.helpers import Classifier, Convolutional, assert_same, blobs, classifier, compilations, weights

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


def same_as_on_arrays(trainer, data, x=X):
    np.testing.assert_allclose(trainer.predict(data), trainer.predict(x), atol=1e-5)
    assert trainer.evaluate(data) == pytest.approx(trainer.evaluate((x, Y)))


@pytest.mark.extended
@pytest.mark.parametrize("sampler", [None, "SubsetRandomSampler", "WeightedRandomSampler"])
def test_a_pytorch_loader_is_read_in_order_and_whole(trainer, sampler):
    import torch
    from torch.utils import data

    arguments = [range(45)] if sampler == "SubsetRandomSampler" else [np.ones(45), 9]
    order = {"sampler": getattr(data, sampler)(*arguments)} if sampler else {"shuffle": True}
    loader = data.DataLoader(data.TensorDataset(*map(torch.tensor, (X, Y))), 16, drop_last=True, **order)
    same_as_on_arrays(trainer, loader)
    same_as_on_arrays(trainer, DataLoadersFactory.from_datasets(loader).loader_train)


def test_a_loader_gets_the_scaling_of_the_augmentations_once(tmp_path):
    def factory(images):
        return DataLoadersFactory.from_datasets(images, images, augment=[Rescale(0.1), RandomFlip()])

    images = np.random.default_rng(0).normal(size=(45, 4, 8, 1)).astype(np.float32)
    loader = DataLoader((images, Y), batch_size=8, shuffle=True, drop_last=True)
    trainer = classifier(tmp_path, module=Convolutional(), data=factory(loader))
    other = factory((images, Y))
    for data in loader, DataLoader((images, Y), batch_size=7), other.loader_train, other.loader_valid:
        same_as_on_arrays(trainer, data, images)


def test_arrays_go_through_the_collate_fn_that_training_arrays_had(tmp_path):
    def collate(samples):
        return np.stack([x for x, _ in samples]) / 100, np.array([y for _, y in samples])

    data = DataLoadersFactory.from_datasets((X * 100, Y), (X * 100, Y), collate_fn=collate)
    trainer = classifier(tmp_path, data=data)
    np.testing.assert_allclose(trainer.predict(X * 100), trainer.net(X), atol=1e-5)
    assert trainer.evaluate((X * 100, Y)) == pytest.approx(trainer.valid_epoch())
    with pytest.raises(ConfigError, match="collate_fn changed the values"):
        Predictor(trainer.export())
    np.testing.assert_allclose(Predictor(tmp_path, collated=True)(X), trainer.net(X), atol=1e-5)
    data.collate_fn = lambda samples: tuple(map(np.stack, zip(*samples, strict=True)))
    np.testing.assert_allclose(Predictor(trainer.export())(X), trainer.net(X), atol=1e-5)


@pytest.mark.extended
def test_the_columns_of_a_dataframe_count_by_name_and_may_be_of_any_numeric_type(tmp_path):
    import pandas

    table = pandas.DataFrame(X, columns=list("abcde")).assign(a=X[:, 0] > 0).astype({"b": "Float64"})
    backwards, plain = table[list("edcba")], table.to_numpy(np.float32)
    trainer = classifier(tmp_path, data=DataLoadersFactory.from_datasets((table, Y), (backwards, Y)))
    assert trainer.train()["Valid"]["CEP"][-1] == pytest.approx(trainer.evaluate((plain, Y))["CEP"])
    same_as_on_arrays(trainer, (backwards, Y), plain)
    for predict in trainer.predict, Predictor(tmp_path):
        np.testing.assert_allclose(predict(backwards), trainer.net(plain), atol=1e-5)
        with pytest.raises(DataError, match="but training had"):
            predict(table.rename(columns={"a": "z"}))


@pytest.mark.extended
def test_a_predictor_takes_the_dataframe_whose_columns_were_the_batch(tmp_path):
    import pandas

    class ByName(Classifier):
        def get_data_from_batch(self, batch, device):
            return super().get_data_from_batch((batch["x"][:, None] * np.ones(5), batch["label"]), device)

    table = pandas.DataFrame({"x": X[:, 0], "label": Y})
    trainer = classifier(tmp_path, ByName, data=DataLoadersFactory.from_datasets(table))
    trainer.train()
    np.testing.assert_allclose(Predictor(tmp_path)(table), trainer.predict(table), atol=1e-5)
