"""The files that TensorBoard's embedding projector reads."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jflaxit.errors import ConfigError
from jflaxit.logdir import RunFolder
from jflaxit.monitor.images import png, tile, to_pixels

_CONFIG = "projector_config.pbtxt"
_MAX_THUMBNAIL = 64
_MAX_SPRITE = 8192  # The projector refuses a larger sheet.


def add_embedding(folder: RunFolder, data: Any, images: Any, labels: Any, step: int, tag: str) -> None:
    """Write one set of points and add it to the projector's list."""
    from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo

    points = np.asarray(data).astype(np.float32)
    if not points.ndim or not points.size:
        raise ConfigError(
            f"An embedding needs a row of features per point, but has the shape {points.shape}."
        )
    points = np.nan_to_num(points.reshape(len(points), -1), posinf=0, neginf=0)
    for name, values in (("label_img", images), ("label", labels)):
        if values is not None and len(values) != len(points):
            raise ConfigError(
                f"{name} has {len(values)} entries for {len(points)} points. Give one for each."
            )

    def save(name: str, content: bytes) -> str:
        path = folder.write(content, "projector", tag, f"{step:08d}", name)
        return path.relative_to(folder.root).as_posix()

    entry = EmbeddingInfo(tensor_name=f"{tag} (step {step})", tensor_shape=points.shape)
    if images is not None:
        sheet, size = _sprite(to_pixels(images))
        entry.sprite.image_path = save("sprite.png", sheet)
        entry.sprite.single_image_dim.extend([size, size])
    if labels is not None:
        entry.metadata_path = save("metadata.tsv", _metadata(labels))
    line = b"\t".join([b"%.6g"] * points.shape[1]) + b"\n"
    entry.tensor_path = save("tensors.tsv", b"".join(line % tuple(row.tolist()) for row in points))
    update_config(folder, entry)


def update_config(folder: RunFolder, newest: Any = None) -> None:
    """Put `newest` at the head of the projector's list, and drop entries whose files are gone."""
    if newest is None and not any(folder.claimed(_CONFIG)):
        return
    from google.protobuf import text_format
    from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

    path = folder.claim(_CONFIG)
    listed = text_format.Parse(path.read_bytes() if path.exists() else b"", ProjectorConfig()).embeddings
    entries = [entry for entry in listed if (folder.root / entry.tensor_path).exists()]
    if newest is not None:
        entries = [newest, *(entry for entry in entries if entry.tensor_path != newest.tensor_path)]
    # The projector opens on the first name in the alphabet, and "latest" comes before "step".
    tags = set()
    for entry in entries:
        tag, _, when = entry.tensor_name.rpartition(" (")
        entry.tensor_name = f"{tag} ({'' if tag in tags else 'latest, '}{when.removeprefix('latest, ')}"
        tags.add(tag)
    config = text_format.MessageToString(ProjectorConfig(embeddings=entries), as_utf8=False)
    folder.write(config.encode(), _CONFIG)


def _metadata(labels: Any) -> bytes:
    """Two columns, because with one the projector skips an empty label and shifts all that follow."""
    if not isinstance(labels, list | tuple):
        labels = np.asarray(labels)
        labels = (labels.reshape(-1) if labels.size == len(labels) else labels).tolist()
    lines = (f"{' '.join(str(label).split())}\t{index}\n" for index, label in enumerate(labels))
    return ("label\tindex\n" + "".join(lines)).encode(errors="backslashreplace")


def _sprite(pixels: np.ndarray) -> tuple[bytes, int]:
    """A square sheet of square thumbnails, and the side of one."""
    columns = math.isqrt(len(pixels) - 1) + 1
    size = min(max(pixels.shape[1:3]), _MAX_THUMBNAIL, _MAX_SPRITE // columns)
    cells = np.zeros((columns * columns, size, size, pixels.shape[-1]), np.uint8)
    if pixels.shape[1:3] == (size, size):
        cells[: len(pixels)] = pixels
    else:
        for index, image in enumerate(pixels):
            picture = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
            if min(picture.size) * size < max(picture.size):  # Too thin to keep its proportions.
                picture = picture.resize((size, size))
            cells[index] = np.asarray(ImageOps.pad(picture, (size, size))).reshape(cells.shape[1:])
    return png(tile(cells, columns, gap=0)), size
