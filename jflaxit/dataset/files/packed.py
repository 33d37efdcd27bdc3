"""Hold a file's column as one string. A string for each cell takes several times the memory and time."""

import functools
import itertools
from collections.abc import Iterable

import numpy as np

END = "\0"  # `read_lines` removes it, so no cell holds one.
_ROWS_AT_ONCE = 128  # Few enough to stay in the processor's cache while they are turned into columns.
_ASCII_SPACES = [character for character in map(chr, range(128)) if character.isspace()]


class PackedColumn:
    def __init__(self, text: str) -> None:
        self.text = text
        #: Whether no cell has a space to strip or an accent to normalize.
        self.is_plain = text.isascii() and not any(space in text for space in _ASCII_SPACES)

    def __getitem__(self, rows: slice) -> list[str]:
        return self.text.split(END, rows.stop or -1)[rows]


@functools.lru_cache(1)  # A column's kind is asked for just before its values.
def plain_numbers(column: PackedColumn) -> np.ndarray | None:
    """The values if every cell is a number as Python writes them. NumPy reads those without a string each."""
    if not column.text or column.text.encode().translate(None, b"0123456789.eE+-\0"):
        return None
    try:
        return np.loadtxt([column.text.replace(END, ",")], delimiter=",", ndmin=1)
    except ValueError:
        return None


def pack_columns(rows: Iterable[list[str]]) -> list[PackedColumn]:
    batches = itertools.batched(rows, _ROWS_AT_ONCE, strict=False)
    parts = [list(map(END.join, zip(*batch, strict=True))) for batch in batches]
    return [PackedColumn(END.join(column)) for column in zip(*parts, strict=True)]
