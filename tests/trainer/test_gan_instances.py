import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from jflaxit.cli import app
from jflaxit.trainer.instances import start_fashionGenerateGanTrainer
from jflaxit.trainer.instances.cifar_pix2pix import colour_images
from jflaxit.trainer.instances.resolution import fold, unfold
from tests.helpers import read_csv


@given(st.tuples(*[st.integers(1, 4)] * 4))
def test_fold_gathers_each_block_of_four_pixels_and_unfold_undoes_it(sizes):
    count, height, width, channels = sizes
    images = np.arange(4 * np.prod(sizes)).reshape(count, 2 * height, 2 * width, channels)
    corners = [images[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
    np.testing.assert_array_equal(fold(images), np.concatenate(corners, -1))
    np.testing.assert_array_equal(unfold(fold(images)), images)


@pytest.mark.extended
def test_the_fashion_gan_trains_both_networks_on_the_sample(tmp_path):
    trainer = start_fashionGenerateGanTrainer(nepochs=1, logdir=tmp_path, sample=True)
    scores = trainer.history["Train_D"]
    assert scores["D_real"][-1] > scores["D_fake"][-1] + 0.1
    # The generator starts near grey, and most pixels of a garment's image are black.
    assert np.asarray(trainer.fake).mean() < -0.1
    assert Image.open(next(tmp_path.glob("plots/Valid/fake/*.png"))).size == (8 * 30 - 2,) * 2


@pytest.mark.extended
def test_the_command_learns_to_colour_a_folder_of_images(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number in range(40):
        Image.new("RGB", (40, 32), (150 + number, 80, 30)).save(photos / f"{number}.png")
    options = ["--data", str(photos), "--logdir", str(tmp_path / "log"), "--epochs", "14"]
    result = CliRunner().invoke(app, ["run", "cifar-pix2pix", *options])
    assert result.exit_code == 0, result.output
    valid = read_csv(tmp_path / "log" / "Valid.csv")
    assert valid["L1"][-1] < 0.9 * valid["L1_grey"][-1]
    assert {"fake", "input", "real"} <= {path.name for path in tmp_path.glob("log/plots/Valid/*")}


def test_pix2pix_reads_cifars_own_layout(tmp_path):
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(
            pickle.dumps({"data": np.full((2, 3072), 255, np.uint8), "labels": [0, 1]})
        )
    data = colour_images(tmp_path)
    assert len(data.dataset_train) == 10
    np.testing.assert_array_equal(data.samples_valid[0], np.ones((2, 32, 32, 3)))


def test_pix2pix_explains_that_the_sample_has_no_colour(tmp_path):
    result = CliRunner().invoke(app, ["run", "cifar-pix2pix", "--sample", "--logdir", str(tmp_path / "log")])
    assert result.exit_code == 1 and "--data FOLDER" in result.output
    assert not (tmp_path / "log").exists()
