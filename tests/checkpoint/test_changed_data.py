"""Data that a run changes as it goes, and data that has changed by the time of a resume."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest

from jflaxit.dataset import DataLoader, DataLoadersFactory, NumericTable
from jflaxit.dataset.augment import Rescale
from jflaxit.errors import CheckpointError
from jflaxit.trainer.run.same_data import descriptions_of
from tests.helpers import Classifier, Convolutional, blobs, classifier, ctrl_c_at

pytestmark = pytest.mark.filterwarnings("ignore:The run had changed")


def noisy(batch, key):
    return batch[0] + np.asarray(jax.random.normal(key, batch[0].shape)), batch[1]


def data(**options):
    return DataLoadersFactory.from_datasets(blobs(), blobs(8, 1), batch_size=8, **options)


def changing(change, stage="train_epoch"):
    def changed_first(self):
        change(self)
        return getattr(Classifier, stage)(self)

    return type("Changing", (Classifier,), {stage: changed_first})


def test_data_that_is_set_anew_in_each_epoch_does_not_repeat_the_first(tmp_path):
    def anew(trainer):
        trainer.datasets = data(augment=noisy)

    expected = classifier(tmp_path / "a", data=data(augment=noisy)).train()
    assert classifier(tmp_path / "b", changing(anew)).train() == expected
    assert DataLoader(blobs()).state_dict()["epoch"] == 0


def test_a_new_setting_goes_on_with_the_next_epoch():
    plain, changed = data(), data()
    for _ in range(3):
        changed.batch_size = 8
        np.testing.assert_array_equal(*(next(iter(each.loader_train))[0] for each in (plain, changed)))


def test_no_pass_over_a_small_set_repeats_one_of_another_epoch(tmp_path):
    orders = []

    def pass_three_times(trainer):
        orders.extend(next(iter(trainer.labelled))[0].tobytes() for _ in range(3))

    trainer = classifier(tmp_path, changing(pass_three_times), 3)
    trainer.labelled = DataLoader(blobs(), batch_size=24, shuffle=True)
    trainer.train()
    assert len(set(orders)) == 9


def test_a_loader_that_was_put_back_is_not_owed(tmp_path):
    def borrow(trainer):
        kept, trainer.datasets.loader_train = trainer.datasets.loader_train, DataLoader(blobs())
        trainer.datasets.loader_train = kept

    classifier(tmp_path, changing(borrow), 1).train()
    assert len(classifier(tmp_path).train(resume=True)["Train"]["CEP"]) == 2


def test_a_finished_run_is_not_tested_or_exported_with_the_scaling_that_it_had_replaced(tmp_path):
    def rescale(trainer):
        trainer.datasets.augment = [Rescale(2.0)]

    def trainer_with(*augment):
        images = np.random.default_rng(0).random((8, 8, 4, 1), np.float32), blobs(8)[1]
        samples = DataLoadersFactory.from_datasets(images, images, augment=list(augment))
        return classifier(tmp_path, changing(rescale), 1, Convolutional(), samples)

    history = trainer_with().train()
    for use in (lambda trainer: trainer.train(resume=True), Classifier.load_best):
        with pytest.raises(CheckpointError, match="differs in its fixed augmentations"):
            use(trainer_with())
    assert trainer_with(Rescale(2.0)).train(resume=True) == history
    with pytest.raises(AttributeError):
        trainer_with().datasets.augment.append(Rescale(2.0))


def test_shuffled_arrays_do_not_pass_for_the_same_split():
    inputs = blobs()[0]
    splits = (
        DataLoadersFactory.from_datasets((x, x[:, 0]), valid_size=8)
        for x in (inputs, inputs[::-1], inputs + 0)
    )
    first, shuffled, same = (descriptions_of(SimpleNamespace(datasets=each)) for each in splits)
    assert first == same != shuffled


def test_a_set_that_grows_is_resumed_in_mid_epoch(tmp_path):
    def grow(trainer):
        trainer.datasets.dataset_train = blobs(24 * trainer.current_epoch)

    def resume(name, batch=0):
        return classifier(
            tmp_path / name, changing(grow), data=data(augment=ctrl_c_at(batch)), jit=False
        ).train(resume=True)

    with pytest.raises(KeyboardInterrupt):
        resume("parts", 5)
    assert resume("parts") == resume("whole")


def test_the_settings_of_a_loader_and_of_ones_own_augmentation_are_resumed(tmp_path):
    class Scale:
        factor = 1.0

        def __call__(self, batch, key):
            return batch[0] * self.factor, batch[1]

    def change(trainer):
        trainer.datasets.augment.factor /= 2
        trainer.datasets.loader_train.batch_size = 24

    def resume(name, epochs):
        scale = Scale()
        scale.factor = 2.0
        return classifier(
            tmp_path / name, changing(change, "_change_lr"), epochs, data=data(augment=scale)
        ).train(resume=True)

    resume("parts", 1)
    assert resume("parts", 2) == resume("whole", 2)


def test_an_augmentation_that_is_set_back_counts_as_set_again(tmp_path):
    def alternate(trainer):
        trainer.datasets.augment = noisy if trainer.current_epoch % 2 else None

    def resume(name, epochs):
        return classifier(tmp_path / name, changing(alternate), epochs).train(resume=True)

    resume("parts", 1)
    assert resume("parts", 2) == resume("whole", 2)


def test_no_epoch_is_validated_on_the_set_that_the_run_had_replaced(tmp_path):
    def harder(trainer):
        trainer.datasets.dataset_valid = blobs(8, 2)

    def resume(stage, epochs):
        return classifier(tmp_path, changing(harder, stage), epochs, data=data()).train(resume=True)

    resume("_change_lr", 1)
    with pytest.raises(CheckpointError, match=r"replaced self\.datasets\.dataset_valid"):
        resume("_change_lr", 2)
    assert len(resume("valid_epoch", 2)["Valid"]["ACC"]) == 2


def table(count=30):
    features, labels = blobs(count)
    return pd.DataFrame(features, columns=list("abcde")).assign(label=np.array(["cat", "dog", "eel"])[labels])


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    classifier(folder, epochs=1, data=NumericTable(table())).train()
    return folder


@pytest.mark.parametrize(
    ("edited", "difference"),
    [
        (table().replace("cat", "kitten"), "classes"),
        (table()[[*"bacde", "label"]], "columns"),
        (table(33), "samples held out"),
    ],
    ids=["renamed class", "swapped columns", "added rows"],
)
def test_a_resume_on_an_edited_table_is_refused(logdir, edited, difference):
    predictor = (logdir / "predictor.safetensors").read_bytes()
    trainer = classifier(logdir, data=NumericTable(edited))
    with pytest.raises(CheckpointError, match=f"differs in its .*{difference}"):
        trainer.train(resume=True)
    with pytest.raises(CheckpointError, match="from other data"):
        trainer.load_best()
    assert (logdir / "predictor.safetensors").read_bytes() == predictor


def test_the_same_table_is_resumed(logdir):
    trainer = classifier(logdir, epochs=1, data=NumericTable(table(), batch_size=4))
    assert len(trainer.train(resume=True)["Valid"]["ACC"]) == 1


def test_more_samples_are_refused_only_if_the_validation_part_is_drawn_from_them(tmp_path):
    def resume(name, epochs, **split):
        samples = DataLoadersFactory.from_datasets(blobs(24 * epochs), batch_size=8, **split)
        return classifier(tmp_path / name, epochs=epochs, data=samples).train(resume=True)

    resume("drawn", 1, valid_size=8), resume("given", 1, valid=blobs(8, 1))
    with pytest.raises(CheckpointError, match="samples held out"):
        resume("drawn", 2, valid_size=8)
    assert len(resume("given", 2, valid=blobs(8, 1))["Valid"]["ACC"]) == 2
