"""The examples that extend the templates learn what they claim to, with no JAX plumbing in them."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import read_csv

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, logdir):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](str(logdir))


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", ["wgan_gp", "conditional_gan", "distillation", "vae", "cyclegan"])
def test_an_example_has_no_plumbing(name):
    assert not re.search("jit|scan|split|stop_gradient", (EXAMPLES / f"{name}.py").read_text())


@pytest.mark.extended
def test_wgan_gp_draws_the_whole_circle_with_a_critic_of_slope_one(tmp_path):
    trainer = run("wgan_gp", tmp_path)
    points = np.asarray(trainer.netG(noise(1000, 2)))
    assert abs(np.linalg.norm(points, axis=1) - 3).mean() < 0.6
    assert np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))[0].min() > 50
    assert trainer.history["Train_D"]["slope"][-1] == pytest.approx(1, abs=0.15)


@pytest.mark.extended
def test_the_conditional_gan_draws_the_class_it_is_asked_for(tmp_path):
    trainer = run("conditional_gan", tmp_path)
    images, labels = map(np.concatenate, zip(*trainer.datasets.loader_train, strict=True))
    means = np.stack([images[labels == label].mean(0) for label in range(10)])
    asked = np.arange(500) % 10
    fakes = np.asarray(trainer.netG((noise(500, 16), asked)))
    nearest = ((fakes[:, None] - means) ** 2).sum((2, 3, 4)).argmin(1)
    assert (nearest == asked).mean() > 0.5


@pytest.mark.extended
def test_the_student_learns_from_a_teacher_that_stays_as_it_was(tmp_path):
    trainer = run("distillation", tmp_path)
    assert trainer.history["Valid"]["ACC"][-1] > 0.75
    images, labels = map(np.concatenate, zip(*trainer.datasets.loader_valid, strict=True))
    scores = np.asarray(trainer.teacher(images))
    before = read_csv(tmp_path / "teacher" / "Valid.csv")["ACC"][-1]
    assert (scores.argmax(-1) == labels).mean() == pytest.approx(before, abs=1e-6)


@pytest.mark.extended
def test_the_vae_carries_images_through_a_noisy_code(tmp_path):
    trainer = run("vae", tmp_path)
    images, _ = trainer.datasets.samples_valid
    valid = trainer.history["Valid"]
    assert valid["MSE"][-1] < images.var(0).mean() / 2
    assert 2 < valid["KL"][-1] < 40
    assert len(list(tmp_path.glob("plots/Valid/output/*.png"))) == trainer.nepochs


@pytest.mark.extended
def test_cyclegan_finds_the_negative_without_pairs(tmp_path):
    trainer = run("cyclegan", tmp_path)
    garments, negatives = trainer.datasets.samples_train
    assert abs(trainer.to_b(garments) + garments).mean() < 0.2
    assert abs(trainer.to_a(negatives) + negatives).mean() < 0.2
