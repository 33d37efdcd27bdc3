from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write(tmp_path):
    """Write a table's text to a file."""

    def write(text, name="table.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def paint(tmp_path):
    """Write an image of one grey level, by which a test knows it again."""

    def paint(name, level=0):
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10), (level,) * 3).save(path)
        return path

    return paint


@pytest.fixture
def levels():
    """A loader's samples, as tuples in which each image is its grey level."""

    def level(array):
        array = np.asarray(array)
        return (np.rint((array[:, 0, 0, 0] + 1) * 127.5) if array.ndim == 4 else array).astype(int).tolist()

    return lambda loader: sorted(row for batch in loader for row in zip(*map(level, batch), strict=True))
