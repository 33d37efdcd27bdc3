"""Find image files and decode them to upright 8-bit pixels."""

import os
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jflaxit.errors import ConfigError, DataError, MissingDataError
from jflaxit.logdir import RunFolder, is_logdir

StrPath = str | os.PathLike[str]
Size = int | Sequence[int]

# Named, because Pillow would otherwise hand a PostScript file called photo.jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
# HEIC cannot be decoded, but is listed: a folder of phone photos must fail and not shrink.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jpe", ".jfif", ".jp2", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def visible_entries(folder: StrPath) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without hidden files and what operating systems or runs leave behind."""
    if not os.path.isdir(folder):
        raise MissingDataError(f"There is no folder {os.path.abspath(folder)}. Check the path.")
    unwanted = _SYSTEM_FOLDERS
    if is_logdir(folder):  # The data's own folder may have been given as the logdir.
        unwanted = unwanted | RunFolder(folder).written()
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith(".") and e.name not in unwanted]
    return sorted((e for e in kept if not (e.is_dir() and is_logdir(e))), key=lambda entry: entry.name)


def walk_files(folder: StrPath, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in _above:  # A link back to a parent.
        return
    for entry in visible_entries(folder):
        if entry.is_dir():
            yield from walk_files(entry.path, _above | {real})
        else:
            yield entry.path


def walk_images(folder: StrPath) -> Iterator[str]:
    """`list_images` as strings, which take a quarter of the time and memory of `Path`s."""
    return filter(is_image_name, walk_files(folder))


def list_images(folder: StrPath) -> list[Path]:
    """Every image file in a folder and below it, sorted, without hidden and system files."""
    return [Path(path) for path in walk_images(folder)]


def height_and_width(size: Size) -> tuple[int, int]:
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
        raise ConfigError(f"size must be a number of pixels or (height, width), but is {size!r}.")
    return int(sides[0]), int(sides[1])


def check_channels(channels: int) -> None:
    if channels not in (1, 3):
        raise ConfigError(f"channels must be 1 (grey) or 3 (RGB), but is {channels!r}.")


def refuse_turned_apart(first: StrPath, second: StrPath) -> None:
    """A pair whose stored pixels line up, but of which a viewer lays only one on its side."""
    with Image.open(first, formats=_FORMATS) as one, Image.open(second, formats=_FORMATS) as other:
        # PNG's reader would decode the whole file to look for EXIF data after the pixels.
        tags = (Image.Image.getexif(file).get(ExifTags.Base.Orientation) for file in (one, other))
        is_one_turned = sum(tag in (5, 6, 7, 8) for tag in tags) == 1
        if is_one_turned and (one.width - one.height) * (other.width - other.height) > 0:
            raise DataError(
                f"Of {first} and {second}, only one is turned by its EXIF orientation, so they do not line "
                "up. Turn the other too, or remove the tag."
            )


def read_image(
    path: StrPath, size: Size | None = None, channels: int = 3, *, half: str | None = None
) -> np.ndarray:
    """Decode a file to a uint8 array of shape (height, width, channels), as a viewer shows it.

    EXIF orientation is applied, transparency is laid over white and 16 bits are scaled to 8.
    With `size` (a side, or height and width) the whole image is resized to it, with antialiasing.
    `half` takes only the "left" or "right" of a pair that stands side by side.
    """
    check_channels(channels)
    shape = None if size is None else height_and_width(size)
    try:
        with Image.open(path, formats=_FORMATS) as file:
            if shape:
                # A JPEG decodes several times faster at 1/2, 1/4 or 1/8 scale. It may yet be turned.
                file.draft(None, (max(shape) * (2 if half else 1), max(shape)))
            ImageOps.exif_transpose(file, in_place=True)
            image = _in_mode(file, "RGB" if channels == 3 else "L")
            if half:
                left = 0 if half == "left" else image.width - image.width // 2
                image = image.crop((left, 0, left + image.width // 2, image.height))
            if shape:
                image = image.resize(shape[::-1], Image.Resampling.BILINEAR)
            return np.array(image).reshape(image.height, image.width, channels)
    except FileNotFoundError:
        raise MissingDataError(f"The image {path} does not exist.") from None
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types.
        raise DataError(
            f"Cannot read the image {path} ({error}). Save it again as JPEG or PNG, or remove it."
        ) from error


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale where Pillow's `convert` would clip, which turns nearly all of a 16-bit image white."""
    white = 1 if image.mode == "F" else 65535
    values = np.asarray(image, np.float32)
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values span {values.min():g} to {values.max():g}, not 0 to {white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
