"""Text on Pillow pictures."""

import unicodedata
from functools import cache, lru_cache
from typing import Any

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

INK: Colour = (33, 37, 41)
FAINT: Colour = (110, 117, 125)
WHITE: Colour = (255, 255, 255)
BLUE: Colour = (16, 78, 150)
RED: Colour = (190, 35, 35)


def canvas(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), WHITE)


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


@lru_cache(maxsize=4096)  # Rendering dominates a picture's cost, and each epoch draws the same words.
def lettering(text: str, size: int = 14, width: int = 10_000, upright: bool = False) -> Image.Image:
    """One line as a mask, shortened in its middle to `width` pixels.

    Pillow's font is ASCII: accents are dropped, and other characters become question marks.
    """
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    full = shown = " ".join("".join(letters).encode("ascii", "replace").decode().split())
    font, kept = _font(size), len(full)
    while (length := font.getlength(shown)) > width and kept > 2:
        kept = max(2, min(kept - 1, int(kept * width / length)))
        shown = f"{full[: kept - kept // 2]}..{full[-(kept // 2) :]}"
    mask = Image.new("L", (int(length) + 2, size + size // 3))
    ImageDraw.Draw(mask).text((0, 0), shown, fill=255, font=font)
    return mask.rotate(90, expand=True) if upright else mask


def stamp(
    picture: Image.Image, mask: Image.Image, x: float, y: float, anchor: str, colour: Colour = INK
) -> None:
    """Paint `mask` with its anchor at (x, y): l, m or r across, then t, m or b down."""
    left = x - mask.width * "lmr".index(anchor[0]) / 2
    top = y - mask.height * "tmb".index(anchor[1]) / 2
    picture.paste(colour, (round(left), round(top)), mask)
