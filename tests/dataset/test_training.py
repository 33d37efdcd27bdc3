"""Datasets of other libraries, all the way to a trained network."""

import csv
import runpy
from pathlib import Path

import pytest
from PIL import Image

from jflaxit.dataset import FashionMNIST

pytestmark = pytest.mark.extended

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracy_of(example, logdir, *arguments):
    runpy.run_path(str(EXAMPLES / example))["main"]([*arguments, "--logdir", str(logdir)])
    with open(logdir / "Valid.csv") as file:
        return float(list(csv.DictReader(file))[-1]["ACC"])


def test_the_tf_data_example_learns(tmp_path):
    assert accuracy_of("tf_data.py", tmp_path / "log", "--epochs", "2") > 0.7


def test_the_hugging_face_example_learns_from_a_local_dataset(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    sample = FashionMNIST(sample=True)
    split, classes = sample.dataset_valid, datasets.ClassLabel(names=sample.class_names)
    columns = {"image": [Image.fromarray(image[..., 0]) for image in split.images], "label": split.labels}
    table = datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image(), label=classes))
    table.to_parquet(tmp_path / "data" / "train.parquet")
    assert accuracy_of("huggingface_dataset.py", tmp_path / "log", str(tmp_path / "data")) > 0.65
