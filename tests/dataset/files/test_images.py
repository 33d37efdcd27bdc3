import numpy as np
import pytest
from PIL import Image

from jflaxit.dataset.files.images import list_images, read_image
from jflaxit.errors import ConfigError, DataError, MissingDataError

# Four differently coloured corners, wider than high.
UPRIGHT = np.kron([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 0]]], np.ones((16, 32, 1))).astype(
    "u1"
)


def test_listing_skips_what_systems_leave_behind(tmp_path, paint):
    for junk in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / junk).write_bytes(b"junk")
    for name in (".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg", "sub/b.png", "A.JPG"):
        paint(name)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / "A.JPG", tmp_path / "sub" / "b.png"]


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, UPRIGHT[:, ::-1]), (3, UPRIGHT[::-1, ::-1]), (6, np.rot90(UPRIGHT)), (8, np.rot90(UPRIGHT, -1))],
)
@pytest.mark.parametrize("size", [None, (8, 16)])
def test_a_turned_photo_comes_upright(tmp_path, orientation, stored, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    expected = UPRIGHT if size is None else UPRIGHT[::4, ::4]
    assert np.abs(read_image(tmp_path / "a.jpg", size).astype(int) - expected).mean() < 10


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("P", "png"), ("P", "gif"), ("RGBA", "png")])
def test_colours_survive_each_mode(tmp_path, mode, suffix):
    Image.fromarray(UPRIGHT).convert(mode).save(tmp_path / f"a.{suffix}")
    assert np.abs(read_image(tmp_path / f"a.{suffix}").astype(int) - UPRIGHT).mean() < 2


def test_transparency_lies_over_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255]]], np.uint8)).save(tmp_path / "alpha.png")
    Image.fromarray(np.array([[9, 0]], np.uint8)).convert("P").save(tmp_path / "keyed.png", transparency=9)
    for name in ("alpha.png", "keyed.png"):
        assert read_image(tmp_path / name, channels=1).tolist() == [[[255], [0]]]


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"), [("u2", 65535, "png"), ("i4", 65535, "tif"), ("f4", 1, "tif")]
)
def test_deep_images_are_scaled_and_not_clipped(tmp_path, dtype, white, suffix):
    Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert read_image(tmp_path / f"a.{suffix}")[0].tolist() == [[0] * 3, [51] * 3, [255] * 3]


def test_what_cannot_be_read_is_named(tmp_path, paint):
    whole = paint("cut.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[:-12])
    (tmp_path / "page.jpg").write_text("<html>")
    Image.fromarray(np.array([[-5, 900]], np.float32)).save(tmp_path / "depth.tif")
    for name in ("cut.jpg", "page.jpg", "depth.tif"):
        with pytest.raises(DataError, match=name):
            read_image(tmp_path / name)
    with pytest.raises(MissingDataError, match=r"gone\.jpg"):
        read_image(tmp_path / "gone.jpg")
    with pytest.raises(ConfigError, match="size"):
        read_image(tmp_path / "cut.jpg", (32, 32, 3))
