import importlib

import jax
import numpy as np
import optax
import pytest
from sklearn.metrics import accuracy_score, confusion_matrix, log_loss

from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.engine.batches import Batch
from jflaxit.errors import ConfigError, DataError
from tests.helpers import (
    Classifier,
    Net,
    PlainLoop,
    assert_same,
    blobs,
    classifier,
    cross_entropy,
    read_csv,
    weights,
)


def data_with(labels, batch_size=8, valid=True):
    split = (blobs(len(labels))[0], labels)
    return DataLoadersFactory.from_datasets(split, split if valid else None, batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [1, 3, 10])
def test_validation_counts_every_sample_once(tmp_path, batch_size):
    x, y = blobs(10)
    trainer = classifier(tmp_path, data=data_with(y, batch_size))
    scores = np.asarray(trainer.net(x), np.float64)
    chances = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    expected = {"ACC": accuracy_score(y, scores.argmax(-1)), "CEP": log_loss(y, chances)}
    assert trainer.valid_epoch() == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("flat"), data=data_with(blobs(9)[1])).train()


@pytest.mark.parametrize(
    "reshape",
    [
        lambda y: y[:, None],
        lambda y: y.astype(np.float32),
        lambda y: np.eye(3)[y],
        lambda y: y.astype(np.uint8),
    ],
)
def test_labels_in_any_form_with_a_last_batch_of_one_give_the_same_metrics(tmp_path, flat, reshape):
    history = classifier(tmp_path, data=data_with(reshape(blobs(9)[1]))).train()
    for tag in flat:
        assert_same(flat[tag], history[tag], 1e-6)


def test_soft_labels_reach_the_hook(tmp_path):
    class Soft(Classifier):
        def compute_loss(self):
            loss = optax.softmax_cross_entropy(self.output, self.ground_truth).mean()
            return loss, {"top": self.ground_truth.max()}

    soft = np.eye(3)[blobs()[1]] * 0.25 + 0.25
    assert classifier(tmp_path, Soft, data=data_with(soft)).train()["Train"]["top"] == [0.5, 0.5]


def test_an_override_may_return_two_values_and_repair_the_labels(tmp_path, flat):
    class FromOne(Classifier):
        def get_data_from_batch(self, batch, device):
            inputs, target, _ = super().get_data_from_batch(batch, device)
            return inputs, target - 1

    assert classifier(tmp_path, FromOne, data=data_with(blobs(9)[1] + 1)).train() == flat


def test_text_in_a_batch_is_no_obstacle(tmp_path, flat):
    class FromDict(Classifier):
        def get_data_from_batch(self, batch, device):
            return batch["x"], batch["y"]

    samples = [{"x": x, "y": y, "file": f"{x[0]}.png"} for x, y in zip(*blobs(9), strict=True)]
    data = DataLoadersFactory.from_datasets(samples, samples, batch_size=8)
    assert classifier(tmp_path, FromDict, data=data).train() == flat


@pytest.mark.parametrize("label", [3, -1, 0.5])
@pytest.mark.parametrize(("cls", "jit"), [(Classifier, True), (Classifier, False), (PlainLoop, True)])
def test_a_label_that_is_no_class_is_named(tmp_path, cls, jit, label):
    labels = blobs()[1].astype(type(label))
    labels[13] = label
    with pytest.raises(DataError, match=f"label {label} is not a class id"):
        classifier(tmp_path, cls, data=data_with(labels, valid=False), jit=jit).train()
    assert not list(tmp_path.glob("checkpoint/step-*"))


def test_a_bad_validation_label_is_named(tmp_path):
    data = DataLoadersFactory.from_datasets(blobs(), (blobs(3)[0], np.array([0, 7, 1])))
    with pytest.raises(DataError, match="label 7 is"):
        classifier(tmp_path, data=data).train()


@pytest.mark.parametrize("cls", [Classifier, PlainLoop])
def test_an_output_narrower_than_num_class_is_named(tmp_path, cls):
    with pytest.raises(ConfigError, match=r"\(8, 2\), but num_class=3"):
        classifier(tmp_path, cls, module=Net(classes=2)).train()


def test_validation_and_its_pictures_do_not_change_training(tmp_path):
    runs = [classifier(tmp_path / str(v), module=Net(layered=True), valid=v, epochs=3) for v in (False, True)]
    for trainer in runs:
        trainer.train()
    assert_same(weights(runs[0].net), weights(runs[1].net))
    assert list(read_csv(tmp_path / "True" / "Valid.csv")["step"]) == [3, 6, 9]


class Flat(Net):
    def __call__(self, images):
        return super().__call__(images[:, 0, :, 0])


def test_the_confusion_matrix_and_the_worst_mistakes_are_the_true_ones(tmp_path, monkeypatch):
    x, y = blobs(200)
    images = np.broadcast_to(x[:, None, :, None], (200, 5, 5, 1))
    data = DataLoadersFactory.from_datasets(
        (images[:8], y[:8]), (images, y), batch_size=8, class_names=["a", "b", "c"]
    )
    trainer = classifier(tmp_path, module=Flat(), data=data, epochs=1)
    drawn = {}
    for name in ("confusion_matrix", "mistakes"):
        monkeypatch.setattr(
            type(trainer.watcher), name, lambda _, *args, name=name: drawn.update({name: args})
        )
    trainer.train()
    scores = np.asarray(trainer.net(images))
    confidence = np.exp(scores).max(-1) / np.exp(scores).sum(-1) * (scores.argmax(-1) != y)
    worst = np.argsort(-confidence)[:16]
    np.testing.assert_array_equal(drawn["confusion_matrix"][0], confusion_matrix(y, scores.argmax(-1)))
    np.testing.assert_array_equal(drawn["mistakes"][0], images[worst])
    assert drawn["mistakes"][1] == ["abc"[label] for label in y[worst]]


@pytest.mark.parametrize(("dtype", "classes"), [(np.uint8, 256), (np.int8, 200)])
def test_labels_of_eight_bits_may_have_more_classes_than_they_can_count(tmp_path, dtype, classes):
    trainer = classifier(
        tmp_path, module=Net(classes=classes), data=data_with(np.arange(100, 108, dtype=dtype))
    )
    trainer.num_class = classes
    trainer.train()
    assert trainer.labels.tolist() == list(range(100, 108))


def test_several_labels_for_one_sample_are_refused(tmp_path):
    with pytest.raises(DataError, match=r"2 classes at once.*SupSingleModelTrainer"):
        classifier(tmp_path, data=data_with(np.float32([[1, 0, 0], [0, 1, 1]]))).train()


@pytest.mark.parametrize("as_dict", [False, True])
def test_packed_inputs_count_by_their_samples(tmp_path, capsys, as_dict):
    class FromDict(Classifier):
        def get_data_from_batch(self, batch, device):
            return super().get_data_from_batch((batch["bags"], batch["y"]), device)

    class Bags(Net):
        def __call__(self, packed):
            rows, owners, lengths = packed
            return jax.ops.segment_sum(super().__call__(rows), owners, len(lengths))

    def pack(samples):
        bags, labels = zip(*samples, strict=True)
        lengths = np.array(list(map(len, bags)))
        return (np.concatenate(bags), np.repeat(np.arange(len(bags)), lengths), lengths), np.array(labels)

    samples = [(blobs(20 if label else 2)[0], label) for label in (1, 1, 0, 0)]
    collate = (lambda some: dict(zip(["bags", "y"], pack(some), strict=True))) if as_dict else pack
    data = DataLoadersFactory.from_datasets(samples, samples, batch_size=2, collate_fn=collate)
    trainer = classifier(tmp_path, FromDict if as_dict else Classifier, epochs=1, module=Bags(), data=data)
    loss = trainer.train()["Valid"]["CEP"][0]
    inputs, labels = pack(samples)
    assert loss == pytest.approx(float(cross_entropy(trainer.net(inputs), labels)), rel=1e-5)
    assert "has 20 rows for one sample" in capsys.readouterr().err


@pytest.mark.parametrize("library", ["jflaxit", pytest.param("torch", marks=pytest.mark.extended)])
def test_time_major_batches_count_by_their_samples(tmp_path, library):
    class OverTime(Net):
        def __call__(self, steps):
            return super().__call__(steps).mean(0)

    def time_major(samples):
        sequences, labels = zip(*samples, strict=True)
        return np.stack(sequences, 1), np.array(labels)

    samples = list(zip(blobs(18)[0].reshape(9, 2, 5), blobs(9)[1], strict=True))
    loader_type = (
        DataLoader if library == "jflaxit" else importlib.import_module("torch.utils.data").DataLoader
    )
    loader = loader_type(samples, batch_size=8, collate_fn=time_major)
    data = DataLoadersFactory.from_datasets(loader, loader)
    trainer = classifier(tmp_path, module=OverTime(), data=data)
    inputs, labels = time_major(samples)
    assert trainer.valid_epoch()["CEP"] == pytest.approx(
        float(cross_entropy(trainer.net(inputs), labels)), rel=1e-5
    )


def test_labels_come_from_a_get_data_from_batch_that_is_set_on_the_trainer(tmp_path):
    trainer = classifier(tmp_path)
    original = trainer.get_data_from_batch
    trainer.get_data_from_batch = lambda batch, device: (original(batch, device)[0], 0 * batch[1] + 2)
    trainer.train_epoch()
    assert set(trainer.labels.tolist()) == {2}


def test_a_dict_with_packed_labels_counts_by_its_inputs():
    assert Batch({"image": np.zeros((8, 4)), "labels": np.zeros(37)}).samples == 8
