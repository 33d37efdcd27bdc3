import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics.pairwise import polynomial_kernel

from jflaxit.assessment import (
    FeatureExtractor,
    FID_score,
    InceptionExtractor,
    KID_score,
    feature_statistics,
)
from jflaxit.dataset import ArrayDataset, DataLoader
from jflaxit.errors import ConfigError, DataError, MissingDataError
from jflaxit.model import Model


def pixels(batch):
    return batch


class UnitPixels(FeatureExtractor):
    """Gets images as Inception does, without its weights."""

    needs_unit_range = True


def features(count, width, seed):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, width)) @ random.normal(size=(width, width)) + random.normal(size=width)


def images(count, seed, channels=3):
    return np.random.default_rng(seed).integers(0, 256 - 40 * seed, (count, 3, 4, channels), np.uint8)


def save(folder, batch):
    folder.mkdir()
    for index, image in enumerate(batch):
        Image.fromarray(image).save(folder / f"{index:03d}.png")
    return folder


def scipy_fid(a, b):
    first, second = np.atleast_2d(np.cov(a.T)), np.atleast_2d(np.cov(b.T))
    root = scipy.linalg.sqrtm(first @ second).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root)


@given(st.integers(30, 2500), st.integers(1, 24), st.integers(7, 3000), st.integers(0, 99))
def test_fid_matches_scipy_for_any_batch_size(count, width, batch_size, seed):
    a, b = features(count, width, seed), features(200, width, seed + 1)
    assert FID_score(a, b, pixels, batch_size=batch_size) == pytest.approx(scipy_fid(a, b), rel=1e-7)


@pytest.mark.parametrize("count", [2, 10, 500])
def test_fid_of_a_set_with_itself_is_zero(count):
    a = features(count, 64, 0)
    assert 0 <= FID_score(a, a, pixels) < 1e-8


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_fid_with_fewer_samples_than_features_is_real_and_right():
    a, b = features(8, 100, 0), features(15, 100, 1)
    score = FID_score(a, b, pixels)
    assert score == pytest.approx(scipy_fid(a, b), rel=1e-5)
    assert score == pytest.approx(FID_score(b, a, pixels), rel=1e-12)


def test_a_collapsed_set_has_a_finite_fid():
    b = features(50, 6, 0)
    expected = np.square(b.mean(0) - 1).sum() + b.var(0, ddof=1).sum()
    assert FID_score(np.ones((20, 6)), b, pixels) == pytest.approx(expected)


def test_a_large_offset_costs_no_digits():
    a, b = features(3000, 5, 0), features(3000, 5, 1)
    assert FID_score(a + 1e8, b + 1e8, pixels) == pytest.approx(scipy_fid(a, b), rel=1e-6)


def test_kid_matches_the_unbiased_estimate_from_scikit_learns_kernel():
    a, b = features(1300, 8, 0), features(1100, 8, 1)

    def within(x):
        return polynomial_kernel(x)[~np.eye(len(x), dtype=bool)].mean()

    expected = within(a) + within(b) - 2 * polynomial_kernel(a, b).mean()
    assert KID_score(a, b, pixels) == pytest.approx(expected, rel=1e-9)


def test_kid_samples_a_sorted_stream_evenly_whatever_its_batches():
    stream = np.arange(40_000.0)[:, None]
    sample = feature_statistics(stream, pixels, batch_size=5000).sample
    assert len(np.unique(sample)) == 10_000
    np.testing.assert_allclose(np.histogram(sample, 4, (0, 40_000))[0], 2500, rtol=0.08)
    np.testing.assert_array_equal(sample, feature_statistics(stream, pixels, batch_size=333).sample)


def test_memory_does_not_grow_with_the_stream():
    def peak(batches):
        stream = itertools.repeat(features(1000, 32, 0), batches)
        tracemalloc.start()
        feature_statistics(stream, pixels, batch_size=1000)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(100) < 1.3 * peak(40)


def test_arrays_loaders_folders_and_statistics_give_one_score(tmp_path):
    a, b = images(37, 0), images(41, 1)
    expected = pytest.approx(scipy_fid(*(x.reshape(len(x), -1) / 127.5 - 1 for x in (a, b))), rel=1e-5)
    loader = DataLoader(ArrayDataset(a, np.arange(37)), batch_size=5, shuffle=True)
    dicts = [{"image": a[:30]}, {"image": a[30:]}]
    for source in (a, a / 127.5 - 1, loader, dicts, save(tmp_path / "a", a), feature_statistics(a, pixels)):
        assert FID_score(source, b, pixels) == expected
    assert FID_score(a, feature_statistics(b, pixels)) == expected


def test_a_loader_that_reuses_its_buffer_is_read_rightly():
    a, buffer = features(60, 4, 0), np.empty((6, 4))

    def loader():
        for batch in np.split(a, 10):
            buffer[:] = batch
            yield buffer

    assert FID_score(loader(), a, pixels) < 1e-9


def test_each_stated_range_gives_the_same_score(tmp_path):
    a, b, unit = images(50, 0), images(50, 1), UnitPixels(pixels)
    expected = pytest.approx(FID_score(a / 127.5 - 1, b / 127.5 - 1, pixels), rel=1e-5)
    assert FID_score(a / 127.5 - 1, b, unit) == expected
    assert FID_score(a / 255, save(tmp_path / "b", b), unit, value_range=(0, 1)) == expected
    assert FID_score(a.astype(float), b.astype(int), unit, value_range=(0, 255)) == expected


def test_a_batch_without_negative_values_is_scaled_like_the_rest():
    a = images(40, 0) / 127.5 - 1
    a[:8] = np.abs(a[:8])
    statistics = feature_statistics(a, UnitPixels(pixels), batch_size=8)
    np.testing.assert_allclose(statistics.mean, a.mean(0).ravel(), atol=1e-6)


@pytest.mark.parametrize("scale, finding", [(1 / 255, "no negative value"), (1.0, "from 0 to 255")])
def test_floats_that_are_not_in_the_default_range_are_refused(scale, finding):
    with pytest.raises(DataError, match=f"{finding}.*value_range"):
        FID_score(images(40, 0) * scale, images(40, 1), UnitPixels(pixels))


def test_an_endless_stream_in_the_wrong_range_is_refused_early():
    with pytest.raises(DataError, match="value_range"):
        feature_statistics(itertools.repeat(images(8, 0) / 255), UnitPixels(pixels))


def test_a_generator_gone_pale_or_wild_is_scored_in_the_range_of_the_real_statistics():
    real = feature_statistics(images(40, 0) / 127.5 - 1, UnitPixels(pixels))
    pale = images(40, 1) / 255
    assert FID_score(pale, real) == FID_score(pale, real, value_range=(-1, 1)) > 1
    assert FID_score(pale * 9, real) == FID_score(np.minimum(pale * 9, 1), real)


def test_max_samples_ends_a_stream_and_draws_from_all_of_an_array():
    assert feature_statistics(itertools.repeat(np.eye(7)), pixels, max_samples=45).count == 45
    by_class = np.repeat([0.0, 1.0], 1000)[:, None]
    assert feature_statistics(by_class, pixels, max_samples=200).mean[0] == pytest.approx(0.5, abs=0.1)


def test_a_score_is_a_float_that_names_its_extractor():
    a, b = features(9, 3, 0), features(9, 3, 1)
    score = FID_score(a, b, pixels)
    assert (score.name, str(score)) == ("FID_pixels", str(float(score)))
    assert pickle.loads(pickle.dumps(score)).name == "FID_pixels"
    assert KID_score(a, b, FeatureExtractor(lambda x: x, "raw")).name == "KID_raw"


def test_statistics_from_another_extractor_are_refused():
    a = features(9, 3, 0)
    with pytest.raises(ConfigError, match="one extractor"):
        FID_score(a, feature_statistics(a, lambda x: x), lambda x: 2 * x)


class Net(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(3, epsilon=0, rngs=nnx.Rngs(0))
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def encode(self, x):
        return self.drop(self.norm(x))

    def __call__(self, x):
        return self.encode(x)


@pytest.mark.parametrize("wrapped, method", list(itertools.product([False, True], repeat=2)))
def test_a_network_extracts_in_eval_mode_and_is_left_unchanged(wrapped, method):
    a, b, module = features(32, 3, 0), features(32, 3, 1), Net()
    network = Model(module, verbose=False) if wrapped else module
    real = feature_statistics(b, network.encode if method else network)
    score = FID_score(a, real, network.encode if method else network)
    assert score == pytest.approx(scipy_fid(a, b), rel=1e-5)
    assert score.name == ("FID_Net_encode" if method else "FID_Net")
    assert not module.drop.deterministic and not module.norm.mean[...].any()


def test_files_of_mixed_sizes_need_a_size(tmp_path):
    folder = save(tmp_path / "a", [*images(3, 0), np.zeros((9, 9, 3), np.uint8)])
    with pytest.raises(DataError, match=r"003\.png.*size="):
        feature_statistics(folder, pixels)
    assert feature_statistics(folder, FeatureExtractor(pixels, size=2, channels=1)).mean.shape == (4,)


@pytest.mark.parametrize(
    "source, extractor, message",
    [
        (np.zeros((1, 3)), pixels, "at least 2 samples"),
        ([], pixels, "at least 2 samples"),
        (7, pixels, "loader"),
        ((np.zeros((5, 3)), np.zeros(5)), pixels, "without their labels"),
        ([{"x": np.zeros((5, 3))}], pixels, "keys"),
        (np.zeros((5, 4)), pixels, "4 features a sample and the target 3"),
        (np.zeros((5, 9000)), pixels, "at most 8,192"),
        (np.zeros((5, 3)), np.mean, "a row per sample"),
        (np.full((5, 3), np.nan), pixels, "NaN"),
        (np.full((5, 8, 8, 3), np.nan), None, "NaN"),
        (-np.ones((5, 3, 8, 8)), None, "channels last"),
    ],
)
def test_bad_input_is_named(source, extractor, message):
    with pytest.raises(DataError, match=message):
        FID_score(source, np.eye(3), extractor)


def test_bad_arguments_fail_before_any_feature_is_computed(tmp_path):
    a = images(4, 0)
    with pytest.raises(MissingDataError, match="nowhere"):
        FID_score(a, tmp_path / "nowhere", lambda batch: 1 / 0)
    with pytest.raises(DataError, match="no image"):
        FID_score(a, tmp_path, lambda batch: 1 / 0)
    with pytest.raises(ConfigError, match="value_range"):
        FID_score(a, a, value_range=(1, 0))
    with pytest.raises(ConfigError, match="64, 192, 768, 2048"):
        InceptionExtractor(dim=100)


def test_statistics_are_refused_beside_another_range_or_after_their_network_has_changed():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 4, 3), np.uint8)
    network = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    statistics = feature_statistics(pixels, network)
    assert FID_score(pixels, statistics, network) == pytest.approx(0, abs=1e-6)
    with pytest.raises(ConfigError, match=r"are of images in \(-1.0, 1.0\)"):
        FID_score(pixels / 255, statistics, value_range=(0, 1))
    network.bias[...] += 1
    with pytest.raises(ConfigError, match="have changed since"):
        FID_score(pixels, statistics)


def test_a_list_of_images_is_not_read_as_batches_of_pixel_rows():
    images = np.zeros((5, 4, 4, 3))
    with pytest.raises(DataError, match="one image or a batch"):
        FID_score(list(images), images, lambda batch: batch.mean(-2))
