import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jflaxit.dataset import DataLoadersFactory, ImageFolder, NumericTable, TextTable
from jflaxit.dataset import copies as finders


def sides(data):
    return [
        {row.tobytes() for x, _ in loader for row in x} for loader in (data.loader_train, data.loader_valid)
    ]


@given(st.lists(st.integers(1, 4), min_size=10, max_size=30), st.integers(0, 9))
def test_no_copy_of_a_row_is_both_trained_and_validated_on(copies, seed):
    ids = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(copies)), copies))
    data = NumericTable({"a": ids // 3, "b": ids % 3, "label": ids % 2}, seed=seed, drop_last=False)
    train, valid = sides(data)
    assert not train & valid and len(train | valid) == len(copies)
    assert abs(len(data.dataset_valid[0]) - len(ids) / 5) < max(copies)


def test_no_copy_of_a_text_is_either():
    texts = [" ".join(["yes"] * count + ["no"]) for count in range(1, 21)] * 2
    train, valid = sides(
        TextTable({"text": texts, "label": [0, 1] * 20}, sequence_length=21, drop_last=False)
    )
    assert (len(train), len(valid), len(train | valid)) == (16, 4, 20)


def test_a_table_of_few_possible_rows_trains_on_all_of_them():
    ids = np.arange(200) % 4
    train, valid = sides(NumericTable({"a": ids // 2, "b": ids % 2, "label": ids % 2}, drop_last=False))
    assert len(train) == 4 and valid <= train


@pytest.mark.filterwarnings("ignore:.*is an id")
def test_an_oversampled_table_with_ids_of_its_own_keeps_its_copies_together():
    rows = np.arange(1200) % 150
    train, valid = sides(
        NumericTable({"id": np.arange(1200), "a": rows / 7, "label": rows % 2}, drop_last=False)
    )
    assert (len(train), len(valid), len(train | valid)) == (120, 30, 150)


def test_many_combinations_of_a_few_categories_are_all_trained_on():
    rows = np.arange(8000) % 200
    x = np.stack([rows // 20, rows % 20], axis=1).astype(np.float32)
    table = NumericTable({"a": x[:, 0], "b": x[:, 1], "label": rows % 2}, drop_last=False)
    arrays = DataLoadersFactory.from_datasets((x, rows % 2), valid_size=0.2, drop_last=False)
    assert len(sides(table)[0]) == len(sides(arrays)[0]) == 200


@given(st.lists(st.integers(1, 4), min_size=15, max_size=30), st.sampled_from(["u1", "f2", "f4", "f8"]))
def test_no_copy_of_an_arrays_row_is_on_both_sides_even_under_another_label(copies, dtype):
    ids = np.repeat(np.arange(len(copies)), copies)
    x = np.zeros((len(ids), 3, 5), dtype, order="F")
    x[:, 2, 1] = ids
    data = DataLoadersFactory.from_datasets((x, np.arange(len(ids)) % 2), valid_size=0.25, drop_last=False)
    train, valid = sides(data)
    assert valid and not train & valid and len(train | valid) == len(copies)


def test_rows_with_nan_or_text_are_compared_by_their_contents():
    numbers = np.array([[np.nan, 1], [np.nan, 2], [np.nan, 1], [np.nan, 1]])
    names = np.array(["a", "a", "a", "b"])
    for texts in (names, names.astype(object)):
        assert finders.in_arrays([numbers, texts]).tolist() == [0, 1, 0, 3]


def test_copies_never_take_a_whole_class_out_of_training():
    labels = np.repeat([0, 1, 2], 4)
    data = DataLoadersFactory.from_datasets((labels[:, None] / 2, labels), valid_size=3, drop_last=False)
    assert list(map(len, sides(data))) == [3, 3]


def test_no_copy_of_an_image_file_is_on_both_sides(tmp_path):
    for number in range(20):
        folder = tmp_path / "ab"[number % 2]
        folder.mkdir(exist_ok=True)
        # Bitmaps of one size that end alike, since their top rows come last.
        pixels = np.zeros((16, 16, 3), np.uint8)
        pixels[-1] = 10 * number
        Image.fromarray(pixels).save(folder / f"{number}.bmp")
        shutil.copy(folder / f"{number}.bmp", folder / f"{number} (copy).bmp")
    train, valid = sides(ImageFolder(tmp_path, size=16, drop_last=False))
    assert (len(train), len(valid), len(train | valid)) == (16, 4, 20)


def test_a_column_of_names_does_not_hide_copies():
    amounts = np.repeat(np.arange(50), 2)
    with pytest.warns(match="'name' is text that differs"):
        data = NumericTable({"name": [f"row {i}" for i in range(100)], "x": amounts, "label": amounts % 2})
    train, valid = sides(data)
    assert valid and not train & valid
