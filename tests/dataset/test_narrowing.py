import numpy as np
import pytest

from jflaxit import Predictor
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.dataset.narrowing import narrowed
from jflaxit.errors import DataError
from tests.helpers import blobs, classifier

RANDOM = np.random.default_rng(0)
MINUTES = 1.7e9 + 60.0 * np.arange(24)
YEARS = RANDOM.uniform(1.6e9, 1.7e9, 24)
LOST = "whose differences float32 would lose"


@pytest.mark.parametrize(
    "array",
    [
        MINUTES,
        -RANDOM.permutation(MINUTES),
        np.stack([YEARS, MINUTES, YEARS[::-1], np.full(24, np.nan)], 1),
        YEARS[:, None] + np.arange(8),
        np.stack([YEARS[:, None] + np.arange(8), RANDOM.normal(size=(24, 8))], -1),
    ],
)
def test_large_numbers_that_lie_close_together_are_refused(array):
    with pytest.raises(DataError, match=LOST):
        narrowed(array, np.float32)


@pytest.mark.parametrize(
    "array",
    [
        YEARS,
        MINUTES[:2],
        MINUTES[:0],
        MINUTES - MINUTES[0],
        np.full((4, 4), 1e12),
        np.full(4, np.inf),
        YEARS[0],
    ],
)
def test_other_numbers_are_just_rounded(array):
    np.testing.assert_array_equal(narrowed(np.asarray(array), np.float32), np.float32(array))


def test_timestamps_are_refused_in_training_and_in_prediction(tmp_path):
    stamped = np.column_stack([blobs()[0][:, :4], MINUTES])
    with pytest.raises(DataError, match=LOST):
        classifier(tmp_path, data=DataLoadersFactory.from_datasets((stamped, blobs()[1]))).train()
    classifier(tmp_path).train()
    with pytest.raises(DataError, match=LOST):
        Predictor(tmp_path)(stamped)


@pytest.mark.extended
def test_hugging_face_columns_keep_the_digits_of_large_numbers():
    import datasets

    table = datasets.Dataset.from_dict(
        {"time": MINUTES, "id": [None, *range(2**30, 2**30 + 23)], "x": MINUTES / 1e9}
    )
    batch = next(iter(DataLoader(table.select([3, 0, 1]), batch_size=3)))
    np.testing.assert_array_equal(batch["time"], MINUTES[[3, 0, 1]])
    np.testing.assert_array_equal(batch["id"], [2**30 + 2, np.nan, 2**30])
    assert batch["x"].dtype == np.float32
