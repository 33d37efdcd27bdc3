"""One CSV file that grows by rows and, when a new key appears, by columns."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jflaxit.logdir import RunFolder, append

_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def cell(value: Any) -> str:
    """`value` as it stands in a CSV file. A number gets the fewest digits that read back to it."""
    if value is None or type(value).__name__ == "NAType":  # pandas' gap.
        return ""
    if isinstance(value, bool | int | float):
        return str(value)
    if hasattr(value, "__array__") and hasattr(value, "dtype") and not isinstance(value, str):
        array = np.asarray(value)
        return cells(array.reshape(1))[0] if array.size == 1 else cell(str(array.tolist()))
    text = str(value)
    # Spreadsheets run what starts like a formula; after an apostrophe they show it.
    return _quoted("'" + text if _FORMULA.match(text) else text)


def cells(column: np.ndarray) -> list[str]:
    """`cell` of each value in a one-dimensional array."""
    if column.dtype.kind == "V" or column.dtype == np.float16:  # "V" is bfloat16 and its relatives.
        column = column.astype(np.float32)
    if column.dtype == np.float32:
        return list(map(str, column))
    return list(map(str if column.dtype.kind in "biuf" else cell, column.tolist()))


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _records(file: BinaryIO) -> Iterator[bytes]:
    """Each whole record without its line end. A last one that a kill tore is left out."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield b"".join(lines).rstrip(b"\r\n")
            lines.clear()


class Table:
    """A CSV file in a run's folder, picked up where it ends if it exists.

    Attributes:
        header: The cells of the first line.
        rows: How many rows follow it.
    """

    def __init__(self, folder: RunFolder, path: Path) -> None:
        self._folder, self._path = folder, path
        self.header: list[str] = []
        self.rows = 0
        self._last_row = b""
        if not self._path.exists():
            return
        whole = 0
        with open(self._path, "rb") as file:
            for index, record in enumerate(_records(file)):
                if index == 0:
                    self.header = list(map(_quoted, next(csv.reader([record.decode("utf-8-sig")]))))
                self.rows, self._last_row, whole = index, record, file.tell()
        if whole < self._path.stat().st_size:
            self.reshape(self.header, self.rows)

    def extend(self, columns: dict[str, Sequence[str]]) -> None:
        """Add rows, given as equally long lists of cells by header cell."""
        if new := [key for key in columns if key not in self.header]:
            self.reshape(self.header + new, self.rows)
        lines = self._lines(columns)
        append(self._path, _encode("\n".join(lines) + "\n"))
        self.rows += len(lines)
        self._last_row = _encode(lines[-1])

    def ends_with(self, row: dict[str, Sequence[str]], ignore: int) -> bool:
        """Whether the last row equals `row`, its first `ignore` cells (numbers) aside."""
        if not self.rows or not row.keys() <= set(self.header):
            return False
        return (
            _encode(self._lines(row)[0]).split(b",", ignore)[ignore:]
            == self._last_row.split(b",", ignore)[ignore:]
        )

    def _lines(self, columns: dict[str, Sequence[str]]) -> list[str]:
        """The rows in the file's order of columns, empty where `columns` has nothing."""
        blank = itertools.repeat("")
        return list(map(",".join, zip(*(columns.get(key, blank) for key in self.header), strict=False)))

    def reshape(self, header: list[str], rows: int) -> None:
        """Keep the first `rows` rows, under a header that extends the present one or begins it.

        Columns are only ever added on the right, so rows gain or lose nothing but trailing commas.
        """
        added = len(header) - len(self.header)
        kept, last_row = 0, b""
        with self._folder.replacing(self._path) as target:
            if header:
                target.write(_encode(",".join(header) + "\n"))
            if rows:
                with open(self._path, "rb") as source:
                    for record in itertools.islice(_records(source), 1, rows + 1):
                        last_row = record + b"," * added if added >= 0 else record.removesuffix(b"," * -added)
                        target.write(last_row + b"\n")
                        kept += 1
        self.header, self.rows, self._last_row = header, kept, last_row
