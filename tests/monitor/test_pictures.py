import numpy as np
import pytest
from PIL import Image

from jflaxit.errors import ConfigError
from jflaxit.monitor import line_plot
from jflaxit.monitor.drawing import BLUE, RED, lettering
from jflaxit.monitor.images import to_pixels
from jflaxit.monitor.plots import commonest_confusions, confusion_picture, mistakes_picture

RAMP = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)


def where(picture, colour):
    """The (y, x) of the pixels that have exactly this colour."""
    return np.argwhere((np.asarray(picture) == colour).all(-1))


@pytest.mark.parametrize(
    "images", [RAMP, RAMP / 255, RAMP / 127.5 - 1, RAMP * 1.0, (RAMP - 127.5) * 2e36, RAMP[..., 0]]
)
def test_every_usual_range_gives_the_same_pixels(images):
    np.testing.assert_array_equal(to_pixels(images), RAMP)


def test_dim_images_are_not_stretched_and_a_given_range_wins():
    dim = np.full((1, 2, 2, 1), 0.2)
    assert to_pixels(dim).max() == 51 and to_pixels(dim, (-1, 1)).max() == 153


@pytest.mark.filterwarnings("error")
def test_values_that_are_not_finite_are_magenta_and_leave_the_rest_alone():
    pixels = to_pixels(np.array([np.nan, np.inf, -1, 1]).reshape(1, 2, 2, 1))
    assert pixels.reshape(4, 3).tolist() == [[255, 0, 255], [255, 0, 255], [0, 0, 0], [255, 255, 255]]


@pytest.mark.parametrize("channels", [2, 4, 7])
def test_other_channel_counts_stand_side_by_side(channels):
    pixels = to_pixels(np.concatenate([RAMP // (index + 1) for index in range(channels)], -1))
    assert pixels.shape == (1, 16, 16 * channels, 1)
    np.testing.assert_array_equal(pixels[:, :, -16:], RAMP // channels)


@pytest.mark.parametrize("classes", [2, 21, 1000, 1500])
def test_a_confusion_is_drawn_in_the_true_row_and_the_predicted_column(classes):
    counts = np.zeros((classes, classes), int)
    counts[-1, 0] = 7
    picture = confusion_picture(counts, [f"a rather long class name, number {i}" for i in range(classes)])
    matrix, cell = where(picture, (246, 248, 251)), where(picture, BLUE)
    assert cell[:, 0].max() == matrix[:, 0].max() and cell[:, 1].min() == matrix[:, 1].min()
    assert cell[:, 0].min() > matrix[:, 0].mean() and cell[:, 1].max() < matrix[:, 1].mean()
    assert max(picture.size) < 1500


def test_the_commonest_confusions_leave_out_the_diagonal():
    counts = np.array([[90, 2, 0], [0, 50, 5], [1, 0, 9]])
    assert commonest_confusions(counts, "abc", 2) == ["5 of 55: b -> c", "2 of 92: a -> b"]


def test_a_long_name_is_shortened_to_fit_and_keeps_its_end():
    first, second = (lettering("very " * 50 + end, width=100) for end in "AB")
    assert 80 < first.width <= 102 and first.tobytes() != second.tobytes()


def test_mistakes_keep_their_order_and_proportions():
    colours = np.uint8([[200, 0, 0], [0, 200, 0], [0, 0, 200]])
    picture = mistakes_picture(np.tile(colours[:, None, None], (1, 4, 8, 1)), "abc", "bca", [0.9, 0.8, 0.7])
    boxes = [where(picture, colour) for colour in colours]
    assert [tuple(np.ptp(box, axis=0) + 1) for box in boxes] == [(64, 128)] * 3
    assert sorted(corners := [tuple(box[0]) for box in boxes]) == corners


def test_a_line_plot_marks_its_point_on_a_logarithmic_axis(tmp_path):
    rates = np.logspace(-6, 0, 61)
    losses = np.abs(np.log10(rates) + 4)
    losses[-1] = np.nan
    line_plot(rates, losses, tmp_path / "plot.png", log_x=True, mark=1e-4)
    with Image.open(tmp_path / "plot.png") as picture:
        line, mark = where(picture, BLUE), where(picture, RED)
    y, x = np.median(mark, axis=0)
    assert (x - line[:, 1].min()) / np.ptp(line[:, 1]) == pytest.approx(2 / 5.9, abs=0.01)
    assert y == pytest.approx(line[:, 0].max(), abs=8)


def test_a_flat_line_is_drawn_and_an_impossible_one_refused():
    assert np.ptp(where(line_plot([1, 2], [0, 0]), BLUE)[:, 0]) < 3
    with pytest.raises(ConfigError, match="positive"):
        line_plot([0, 1], [1, 2], log_x=True)
    with pytest.raises(ConfigError, match="no finite point"):
        line_plot([1], [np.nan])
