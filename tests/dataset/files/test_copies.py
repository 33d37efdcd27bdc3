import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jflaxit.dataset import NumericTable, TextTable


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
    assert abs(len(valid) - len(copies) / 5) <= 1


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
