import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jflaxit.dataset import TextTable, TextVectorizer
from jflaxit.dataset.files import load_preprocessor
from jflaxit.errors import ConfigError, DataError


def table(labels):
    return {"text": [f"Shared word{i}" for i in range(len(labels))], "label": labels}


def test_frequent_words_get_low_ids_and_rows_are_cut_or_padded():
    vectorizer = TextVectorizer(max_tokens=5, sequence_length=3).adapt(["The cat, the DOG!", "the dog's ant"])
    assert vectorizer.vocabulary == ["", "[UNK]", "the", "dogs", "dog"]
    ids = vectorizer(["the cat the dog", "Dog.", ""])
    assert ids.dtype == np.int32
    assert ids.tolist() == [[2, 1, 2], [4, 0, 0], [0, 0, 0]]


def test_stop_words_are_dropped_but_negations_are_not_among_them():
    assert TextVectorizer(stop_words="english").adapt(["It is not good"]).vocabulary[2:] == ["not", "good"]
    assert TextVectorizer(stop_words=["Don't"]).adapt(["don't go"])("DON'T go").tolist() == [[2]]


def test_unicode_mode_knows_other_scripts():
    vectorizer = TextVectorizer(unicode=True).adapt(["¿ÉTÉ\u00a0«été»? 好看。"])
    assert vectorizer.vocabulary[2:] == ["été", "看", "好"]


@given(st.lists(st.text(st.characters(max_codepoint=127)), max_size=5))
def test_unicode_mode_changes_nothing_for_ascii(texts):
    plain, wide = (TextVectorizer(unicode=mode).adapt([*texts, "a"]) for mode in (False, True))
    np.testing.assert_array_equal(plain(texts), wide(texts))


def test_the_vectorizer_refuses_misuse():
    with pytest.raises(ConfigError, match="adapt"):
        TextVectorizer()(["a"])
    with pytest.raises(DataError, match="Text 1 is nan"):
        TextVectorizer().adapt(["a", float("nan")])
    with pytest.raises(ConfigError, match="max_tokens"):
        TextVectorizer(max_tokens=2)
    with pytest.raises(ConfigError, match="list of words"):
        TextVectorizer(stop_words="german")


@pytest.mark.extended
@pytest.mark.parametrize(("max_tokens", "length"), [(None, None), (40, 4)])
def test_ids_equal_those_of_keras(max_tokens, length):
    from keras.layers import TextVectorization

    letters = [*"abAB1éÉß好 \t\n\r\x0b\x0c\x1c\u00a0\u2019", *"    ", *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"]
    random = np.random.default_rng(0)
    texts = ["[UNK]", *("".join(random.choice(letters, random.integers(40))) for _ in range(600))]
    theirs = TextVectorization(max_tokens=max_tokens, output_sequence_length=length)
    theirs.adapt(texts[:400])
    ours = TextVectorizer(max_tokens, length).adapt(texts[:400])
    assert ours.vocabulary == theirs.get_vocabulary()
    np.testing.assert_array_equal(ours(texts), theirs(texts))


def test_a_sorted_table_is_split_by_class_and_the_vocabulary_comes_from_training_alone():
    data = TextTable(table(["pos"] * 30 + ["neg"] * 10), valid_size=0.2)
    assert data.class_names == ["neg", "pos"]
    (train, train_labels), (valid, valid_labels) = data.dataset_train, data.dataset_valid
    assert np.bincount(train_labels).tolist() == [8, 24]
    assert np.bincount(valid_labels).tolist() == [2, 6]
    assert data.vocab_size == 2 + 1 + 32
    assert (train != 1).all()
    assert valid.tolist() == [[2, 1]] * 8


def test_the_seed_decides_the_split():
    words = [TextTable(table(["a", "b"] * 20), seed=seed).vectorizer.vocabulary for seed in (0, 0, 1)]
    assert words[0] == words[1] != words[2]


def test_cells_that_look_missing_are_text(write):
    data = TextTable(write("text,label\nnull,NA\nNone,null\nNA,None\n"), valid_size=0)
    assert data.class_names == ["NA", "None", "null"]
    assert sorted(data.vectorizer.vocabulary[2:]) == ["na", "none", "null"]


def test_numbered_classes_keep_their_numbers():
    data = TextTable(table([*map(str, range(12)), "3.0"]), valid_size=0)
    assert data.dataset_train[1].tolist() == [*range(12), 3]


def test_further_tables_use_the_training_ids():
    data = TextTable(table(["a", "b", "c"]), valid=table(["c"]), test=table(["b"]))
    assert len(data.dataset_train[1]) == 3
    assert [next(iter(loader))[1].tolist() for loader in (data.loader_valid, data.loader_test)] == [[2], [1]]
    with pytest.raises(DataError, match="row 1, column 'label': 'd' is not a class"):
        TextTable(table(["a", "b"]), valid=table(["a", "d"]))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat", "dog", " "], "row 2.*empty"),
        (["cat", "dog", "cat", "Cat"], "row 3.*'Cat' is written 'cat'"),
        ([0, 1] * 5 + ["n/a"], "row 10.*not a number"),
        (["cat", "cat"], "Two classes"),
    ],
)
def test_a_slip_in_the_labels_is_refused(labels, message):
    with pytest.raises(DataError, match=message):
        TextTable(table(labels))


def test_class_names_set_the_order_and_allow_lookalikes():
    data = TextTable(table(["us", "US"]), class_names=["us", "US"], valid_size=0)
    assert data.dataset_train[1].tolist() == [0, 1]


def test_a_header_is_not_taken_for_a_row(write):
    with pytest.raises(DataError, match="looks like a header"):
        TextTable(write("review,mood\na,x\nb,x\nc,y\nd,y\n"), text=0, label=1)


def test_saved_preprocessing_gives_the_training_ids():
    source = table(["a", "b"] * 3)
    data = TextTable(source, valid_size=0, stop_words=["shared"], sequence_length=4)
    saved = json.loads(json.dumps(data.preprocessing))
    assert saved["class_names"] == ["a", "b"]
    np.testing.assert_array_equal(load_preprocessor(saved)(source["text"]), data.dataset_train[0])


def test_thai_is_split_into_characters():
    assert (TextVectorizer(unicode=True).adapt(["อาหารอร่อย"])("อร่อย") > 1).sum() == 5


@pytest.mark.parametrize("labels", [[f"0.{i % 25:02}1" for i in range(100)], list(range(100, 130))])
def test_amounts_are_not_taken_for_classes_unless_they_are_listed(labels):
    with pytest.raises(DataError, match="numbers that look like amounts"):
        TextTable(table(labels))
    assert TextTable(table(labels), class_names=sorted(set(labels))).num_class == len(set(labels))
