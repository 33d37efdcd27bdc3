"""`jflaxit fit` and `jflaxit predict`, from files to labels."""

import csv
import io
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from flax import nnx
from PIL import Image
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

from jflaxit import Predictor
from jflaxit.cli import app
from jflaxit.dataset import FashionMNIST, ImageFolder, ImageTable, NumericTable, TextTable
from jflaxit.dataset.augment import CenterCrop
from jflaxit.errors import DataError
from jflaxit.predict.raw import RawReader
from jflaxit.trainer.instances import start_fit
from jflaxit.trainer.instances.fit_data import open_data
from tests.helpers import classifier


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, rows):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def command(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def predictions(line):
    return list(csv.DictReader(io.StringIO(command(f"predict {line}"))))


def error_of(line, printed=""):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 1 and result.stdout.partition(":")[0] == printed
    (message,) = result.stderr.splitlines()
    return message


def paint(root, count=20):
    rows = [("file", "label")]
    for index in range(count):
        name = ("dark", "light")[index % 2]
        (root / name).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), (index + 200 * (index % 2),) * 3).save(root / name / f"{index}.png")
        rows.append((f"{name}/{index}.png", name))
    return rows


REVIEWS = [(f"Film {i}, it was {('awful', 'great')[i % 2]}!", ("neg", "pos")[i % 2]) for i in range(40)]


@pytest.mark.filterwarnings("ignore:.*(left out|To learn from)")
def test_each_kind_of_data_is_recognized(tmp_path):
    write("images.csv", paint(tmp_path))
    write("texts.csv", [("S.No", "review", "label"), *((i, *row) for i, row in enumerate(REVIEWS))])
    write("people.csv", [("age", "name", "label"), *((i % 7, *row) for i, row in enumerate(REVIEWS))])
    kinds = {".": ImageFolder, "images.csv": ImageTable, "texts.csv": TextTable, "people.csv": NumericTable}
    write("chinese.csv", [("句", "note", "label"), *((f"很好{i}", "same", i % 2) for i in range(10))])
    assert open_data("chinese.csv").text == "句"
    assert {path: type(open_data(path)) for path in kinds} == kinds
    assert open_data(".").size == (8, 8) and open_data(".", pretrained=True).size == (128, 128)


def test_a_row_of_empty_cells_keeps_its_place_among_new_inputs():
    numbers = RawReader(NumericTable({"a": [1, 3], "b": [0, 2], "label": [0, 1]}, valid_size=0).preprocessing)
    rows, features = numbers.read(write("new.csv", [("a", "b"), (1, 2), ("", ""), (), (3, 0)]))
    assert rows == [2, 3, 5] and features.tolist() == [[-1, 1], [0, 0], [1, -1]]
    texts = RawReader(TextTable({"text": ["a", "b"], "label": [0, 1]}, valid_size=0).preprocessing)
    assert texts.read(Path(write("new.csv", zip(["text", "a", "", "b"]))))[0] == ["a", "", "b"]


def test_a_numeric_table_is_parsed_once():
    write("t.csv", [("x", "label"), *((i / 8, i % 2) for i in range(10))])
    with mock.patch("chardet.detect", return_value={"encoding": "utf-8"}) as detect:
        assert open_data("t.csv").root == "t.csv" and detect.call_count == 1


def test_sentences_beside_other_columns_must_be_chosen_or_ignored():
    rows = [(i % 7, f"it was a fine film on day {i}", i % 2) for i in range(30)]
    write("mixed.csv", [("age", "review", "label"), *rows])
    message = error_of("fit mixed.csv")
    assert "'review'" in message and "--text" in message and "--ignore" in message
    assert type(open_data("mixed.csv", text="review")) is TextTable
    assert open_data("mixed.csv", ignore=["review"]).feature_names == ["age"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit nothing.csv", "no file or folder"),
        ("fit texts.csv", "no column 'label'. Its columns are ['review', 'mood']. Name the one to predict"),
        ("fit texts.csv --label mood --text body", "no column 'body'"),
        ("fit texts.csv --label mood --features review", "to which --features does not apply"),
        ("fit texts.csv --label mood --pretrained", "table of texts, to which --pretrained does not apply"),
        ("fit . --backbone vgg", "resnet50"),
        ("predict log texts.csv", "no logdir or predictor"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_logdir(tmp_path, line, message):
    write("texts.csv", [("review", "mood"), *REVIEWS])
    assert message in error_of(line) and not (tmp_path / "log").exists()


@pytest.mark.extended
def test_texts_are_classified_in_a_new_process_as_by_the_trainer(tmp_path):
    trainer = start_fit(
        write("texts.csv", [("review", "mood"), *REVIEWS]), nepochs=8, label="mood", logdir="run"
    )
    texts = ["=great, it was great", "awful"]
    write("new.csv", [("Review",), *zip(texts)])
    code = "import sys, jflaxit.cli as c; c.app(standalone_mode=False); assert 'flax' not in sys.modules"
    arguments = [sys.executable, "-c", code, "predict", tmp_path / "run", tmp_path / "new.csv"]
    done = subprocess.run(arguments, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows, scores = list(csv.reader(io.StringIO(done.stdout))), np.exp(trainer.predict(texts))
    assert [row[:2] for row in rows] == [["input", "label"], ["'" + texts[0], "pos"], ["awful", "neg"]]
    assert [float(row[2]) for row in rows[1:]] == pytest.approx(scores.max(1) / scores.sum(1), abs=1e-5)
    (tmp_path / "lines.txt").write_text("great, great\n\nawful\n")
    assert [row["label"] for row in predictions("run lines.txt")] == ["pos", "neg"]
    assert trainer.evaluate("texts.csv").classes["pos"] == {
        "precision": 1,
        "recall": 1,
        "f1": 1,
        "support": 20,
    }
    with pytest.raises(DataError, match="a file or a text"):
        Predictor("run").predict("new.csv")


@pytest.mark.extended
def test_a_folder_is_learnt_and_an_unreadable_image_is_named(tmp_path):
    table = write("photos.csv", paint(tmp_path / "photos"))
    assert "jflaxit predict run PATH" in command("fit photos --logdir run --epochs 30")
    rows = predictions("run photos")
    assert len(rows) == 20 and all(row["label"] in row["input"] for row in rows)
    listed = predictions(f"run {table} --column file --root photos")
    assert sorted(listed, key=lambda row: row["input"]) == rows
    assert "by train(resume=True) or --resume" in error_of("fit photos --logdir run", printed="ConvNet")
    (tmp_path / "photos/dark/torn.png").write_bytes(b"\x89PNG")
    assert "Cannot read the image photos/dark/torn.png" in error_of("predict run photos")


def test_image_files_get_the_sizing_of_validation_once(tmp_path):
    rows = paint(tmp_path / "photos", 6)
    Image.effect_mandelbrot((8, 6), (-2, -1, 1, 1), 50).save("photos/dark/0.png")
    data = ImageTable(
        write("photos/all.csv", rows), path="file", size=6, valid_size=0, augment=[CenterCrop(4)]
    )
    flat = nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(48, 3, rngs=nnx.Rngs(0)))
    trainer, paths = classifier("run", module=flat, data=data), data.dataset_train.paths
    expected = trainer.net(data.preprocessor(paths))
    for outputs in Predictor(trainer.export())(paths), trainer.predict("photos/all.csv"):
        np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert trainer.evaluate("photos") == pytest.approx(trainer.evaluate("photos/all.csv"))


@pytest.mark.extended
def test_a_model_of_a_bundled_dataset_reads_image_files():
    data = FashionMNIST(sample=True)
    Image.fromarray(data.dataset_valid.images[0, ..., 0]).save("first.png")
    flat = nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.Linear(1024, 10, rngs=nnx.Rngs(0)))
    trainer = classifier("run", module=flat, data=data)
    outputs = Predictor(trainer.export())("first.png")
    np.testing.assert_allclose(outputs, trainer.net(data.samples_valid[0][:1]), atol=1e-5)


@pytest.mark.extended
def test_a_regression_predicts_in_the_targets_units_with_gaps_and_unseen_categories():
    rows = [(i % 17, "ab"[i % 2], 5000.5 + 100 * (i % 17) + 1000 * (i % 2)) for i in range(200)]
    command(f"fit {write('rents.csv', [('area', 'city', 'rent'), *rows])} --label rent --logdir run")
    known, unseen = predictions("run " + write("new.csv", [("City", "area"), ("b", 10), ("z", "")]))
    assert known == {"input": "2", "label": known["label"], "confidence": ""}
    assert float(known["label"]) == pytest.approx(7000, abs=100) and 5000 < float(unseen["label"]) < 7600
    assert "no column 'city'" in error_of("predict run " + write("short.csv", [("area",), (1,)]))
    with pytest.raises(DataError, match="which column is which"):
        Predictor("run")(np.ones((1, 3)))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_digits])
def test_a_table_comes_within_two_points_of_scikit_learns_mlp(load):
    x, y = load(return_X_y=True)
    header = [*(f"x{i}" for i in range(x.shape[1])), "target"]
    train, test = train_test_split(np.column_stack([x, y]), test_size=0.25, random_state=0, stratify=y)
    command(f"fit {write('train.csv', [header, *train])} --label target --logdir run")
    labels = [int(row["label"]) for row in predictions("run " + write("test.csv", [header, *test]))]
    oracle = make_pipeline(StandardScaler(), MLPClassifier(random_state=0)).fit(train[:, :-1], train[:, -1])
    ours, theirs = (labels == test[:, -1]).mean(), oracle.score(test[:, :-1], test[:, -1])
    print(f"{load.__name__}: fit {ours:.3f}, scikit-learn {theirs:.3f}")
    assert ours >= theirs - 0.02
