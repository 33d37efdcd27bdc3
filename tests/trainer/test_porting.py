"""What a program ported from jdit or PyTorch does at first try."""

import copy

import numpy as np
import pytest
from PIL import Image

from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import ConfigError
from tests.helpers import Classifier, Convolutional, Net, blobs, classifier, weights


@pytest.mark.parametrize("jit", [True, False])
def test_a_copied_teacher_follows_the_student_at_every_step(tmp_path, jit):
    class MeanTeacher(Classifier):
        def train_step(self, batch):
            super().train_step(batch)
            self.teacher.follow(self.net, 0.75)

    trainer = classifier(tmp_path, MeanTeacher, data=DataLoadersFactory.from_datasets(blobs()), jit=jit)
    trainer.teacher = copy.deepcopy(trainer.net)
    expected = weights(trainer.net)["0.head.kernel"]
    for trainer.nepochs in (1, 2):
        trainer.train()
        student = weights(trainer.net)["0.head.kernel"]
        assert np.abs(student - expected).max() > 1e-3
        expected = 0.75 * expected + 0.25 * student
        np.testing.assert_allclose(weights(trainer.teacher)["0.head.kernel"], expected, atol=1e-6)
    with pytest.raises(ConfigError, match="deepcopy"):
        trainer.net.follow(trainer.net, 0.9)


def test_watch_images_shows_the_arrays_that_are_images(tmp_path):
    class Shows(Classifier):
        def _change_lr(self):
            self._watch_images("Train", grid_size=(1, 2), shuffle=True)

    data = DataLoadersFactory.from_datasets((np.zeros((24, 4, 8, 1), np.float32), blobs()[1]))
    classifier(tmp_path, Shows, 1, Convolutional(), data).train()
    (path,) = tmp_path.glob("plots/Train/*/*.png")
    with Image.open(path) as picture:
        assert (path.parent.name, picture.size) == ("input", (18, 4))


def test_a_wrong_argument_to_a_log_is_reported_at_once_even_before_the_run(tmp_path):
    with pytest.raises(TypeError, match="colour"):
        classifier(tmp_path).watcher.text("note", "text", colour="red")


def test_a_follower_takes_the_leaders_statistics_too(tmp_path):
    trainer = classifier(tmp_path, module=Net(layered=True))
    teacher = copy.deepcopy(trainer.net).eval()
    trainer.train()
    teacher.follow(trainer.net, 0)
    np.testing.assert_allclose(teacher(blobs()[0]), trainer.predict(blobs()[0]), atol=1e-6)
