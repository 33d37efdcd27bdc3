import dataclasses
import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import struct
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jflaxit.dataset import Cifar10, FashionMNIST, HandMNIST, cifar, idx, pixels
from jflaxit.errors import DataError, MissingDataError

SAMPLE = Path(idx.__file__).with_name("fashion_sample")
NAMES = [f"{part}-{kind}-ubyte.gz" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
CIFAR_NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def whole(loader):
    return tuple(map(np.concatenate, zip(*loader, strict=True)))


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every download goes to this folder's loopback server, which has the sample's checksums."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    folder = tmp_path / "served"
    folder.mkdir()
    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as httpd:
        url, sums = f"http://127.0.0.1:{httpd.server_port}/", tuple(md5(SAMPLE / name) for name in NAMES)
        for name in ("MNIST", "FASHION_MNIST"):
            monkeypatch.setattr(
                idx, name, dataclasses.replace(getattr(idx, name), url=url, download_md5=sums)
            )
        monkeypatch.setattr(cifar, "URL", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=httpd.serve_forever, args=(0.005,))
        thread.start()
        yield folder
        httpd.shutdown()
        thread.join()


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes as Python 2's one string type, as in the official files."""

    def save_string(self, value):
        raw = value.encode() if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)

    dispatch = {**pickle._Pickler.dispatch, str: save_string, bytes: save_string}


def write_cifar(folder, protocol=2, order="C", pickler=pickle.Pickler):
    folder.mkdir(parents=True)
    data = np.random.default_rng(0).integers(256, size=(6, 4, 3072), dtype=np.uint8)
    for name, rows in zip(CIFAR_NAMES, data, strict=True):
        with open(folder / name, "wb") as file:
            pickler(file, protocol).dump({b"data": np.array(rows, order=order), b"labels": [0, 3, 9, 1]})
    return data.reshape(24, 3, 32, 32).transpose(0, 2, 3, 1)


def test_the_sample_is_small_balanced_and_credited():
    data = FashionMNIST(sample=True)
    images, labels = whole(data.loader_train)
    assert (images.shape, images.dtype, labels.dtype) == ((3500, 32, 32, 1), np.float32, np.int32)
    assert (images.min(), images.max()) == (-1, 1)
    assert np.bincount(labels).tolist() == [350] * 10
    assert np.bincount(whole(data.loader_valid)[1]).tolist() == [100] * 10
    assert (data.class_names[9], data.loader_test) == ("Ankle boot", None)
    assert sum(path.stat().st_size for path in SAMPLE.iterdir()) <= 2_000_000
    assert "Zalando" in (SAMPLE / "LICENSE.txt").read_text()


def test_valid_size_makes_the_official_test_split_the_test_split():
    data = FashionMNIST(sample=True, valid_size=500, size=28)
    (train, _), (valid, labels), (test, _) = map(
        whole, (data.loader_train, data.loader_valid, data.loader_test)
    )
    assert (len(train), np.bincount(labels).tolist(), test.shape) == (3000, [50] * 10, (1000, 28, 28, 1))
    assert not {image.tobytes() for image in train} & {image.tobytes() for image in valid}


@given(st.integers(1, 4), st.integers(1, 30), st.sampled_from([1, 3]), st.integers(1, 50))
def test_resizing_many_images_gives_the_bits_of_resizing_each(count, side, channels, size):
    images = np.random.default_rng(side).integers(256, size=(count, side, side, channels), dtype=np.uint8)
    for image, resized in zip(images, pixels.resize_images(images, size), strict=True):
        alone = Image.fromarray(image[..., 0] if channels == 1 else image).resize(
            (size, size), Image.BILINEAR
        )
        np.testing.assert_array_equal(resized, np.atleast_3d(alone))


def test_a_set_too_large_to_keep_resized_gives_the_same_batches(monkeypatch):
    expected, _ = whole(FashionMNIST(sample=True).loader_valid)
    monkeypatch.setattr(pixels, "_RESIZED_BYTES", 0)
    np.testing.assert_array_equal(whole(FashionMNIST(sample=True).loader_valid)[0], expected)


@pytest.mark.parametrize(
    ("folder", "rename", "unpack"),
    [
        ("", str, False),
        ("", str, True),
        ("FashionMNIST/raw", lambda name: name.removesuffix(".gz"), True),
        ("", lambda name: name.removesuffix(".gz").replace("-idx", ".idx"), True),
    ],
)
def test_each_layout_of_the_files_gives_the_same_data(tmp_path, folder, rename, unpack):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name in NAMES:
        content = (SAMPLE / name).read_bytes()
        (tmp_path / folder / rename(name)).write_bytes(gzip.decompress(content) if unpack else content)
    np.testing.assert_equal(FashionMNIST(tmp_path).samples_valid, FashionMNIST(sample=True).samples_valid)


def test_a_download_lands_in_torchvisions_layout_and_is_not_repeated(tmp_path, server):
    shutil.copytree(SAMPLE, server, dirs_exist_ok=True)
    HandMNIST(tmp_path / "data")
    assert sorted(os.listdir(tmp_path / "data/MNIST/raw")) == sorted(NAMES)
    shutil.rmtree(server)
    assert HandMNIST(tmp_path / "data", batch_size=100).nsteps_train == 35


def test_a_download_with_a_wrong_checksum_leaves_no_file(tmp_path, server):
    (server / NAMES[0]).write_bytes((SAMPLE / NAMES[0]).read_bytes()[:1000])
    with pytest.raises(MissingDataError, match="checksum"):
        FashionMNIST(tmp_path / "data")
    assert not os.listdir(tmp_path / "data/FashionMNIST/raw")


@pytest.mark.parametrize(
    ("kind", "names", "folder"), [(FashionMNIST, NAMES, "FashionMNIST/raw"), (Cifar10, [cifar.ARCHIVE], "")]
)
def test_a_failed_download_says_which_files_to_put_where(tmp_path, kind, names, folder):
    with pytest.raises(MissingDataError) as error:
        kind(tmp_path / "data")
    assert f"Get {', '.join(names)} from" in str(error.value)
    assert f"put them in {tmp_path / 'data' / folder}." in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((SAMPLE / NAMES[3]).read_bytes()[:200], "cut short"),
        (b"<html>Not found</html>", "not a complete IDX"),
        (struct.pack(">2I", 2049, 5) + bytes(5), "1000 images has one of 5 labels"),
        (struct.pack(">2I", 2049, 10_000) + bytes(10_000), "checksum"),
    ],
    ids=["cut", "html", "other-count", "other-content"],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    shutil.copytree(SAMPLE, tmp_path / "data")
    (tmp_path / "data" / NAMES[3]).write_bytes(content)
    with pytest.raises(DataError, match=message):
        FashionMNIST(tmp_path / "data")


def test_the_checksum_is_of_the_content_so_that_recompressed_files_pass(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE, tmp_path / "data")
    contents = (
        struct.pack(">4I", 2051, 10_000, 28, 28) + bytes(7_840_000),
        struct.pack(">2I", 2049, 10_000) + bytes(10_000),
    )
    for name, content in zip(NAMES[2:], contents, strict=True):
        (tmp_path / "data" / name).write_bytes(gzip.compress(content, 1))
    sums = ("", "", *(hashlib.md5(content).hexdigest() for content in contents))
    monkeypatch.setattr(idx, "MNIST", dataclasses.replace(idx.MNIST, content_md5=sums))
    assert len(HandMNIST(tmp_path / "data").dataset_valid) == 10_000


@pytest.mark.parametrize(
    ("folder", "how"),
    [
        ("data/cifar-10-batches-py", (2, "C", Python2Pickler)),
        ("data", (2, "F")),
        ("data", (4,)),
        ("data", (5, "F")),
    ],
)
def test_cifar_is_read_channels_last(tmp_path, folder, how):
    expected = write_cifar(tmp_path / folder, *how) / 127.5 - 1
    data = Cifar10(tmp_path / "data", shuffle=False)
    images, labels = whole(data.loader_train)
    np.testing.assert_allclose(images, expected[:20], atol=1e-6)
    np.testing.assert_allclose(whole(data.loader_valid)[0], expected[20:], atol=1e-6)
    assert labels.tolist() == [0, 3, 9, 1] * 5


def test_cifar_is_downloaded_and_read_from_its_archive(tmp_path, server, monkeypatch):
    expected = write_cifar(tmp_path / "made")
    with tarfile.open(server / cifar.ARCHIVE, "w:gz") as archive:
        archive.add(tmp_path / "made", "cifar-10-batches-py")
    monkeypatch.setattr(cifar, "ARCHIVE_MD5", md5(server / cifar.ARCHIVE))
    np.testing.assert_array_equal(Cifar10(tmp_path / "data").dataset_train.images, expected[:20])


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar(tmp_path / "data")
    (tmp_path / "data/data_batch_2").write_bytes(pickle.dumps({b"data": MakesFolder()}))
    with pytest.raises(DataError, match=r"data_batch_2.*mkdir"):
        Cifar10(tmp_path / "data")
    assert not (tmp_path / "ran").exists()
