"""The one reader of tables: files and DataFrames become named columns that know their row numbers."""

import dataclasses
import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np

from jflaxit.dataset.files.delimited import find_layout, name_key, read_lines, read_rows
from jflaxit.dataset.files.packed import pack_columns
from jflaxit.errors import ConfigError, DataError

Column = str | int
_TOTALS = {"total", "totals", "grand total", "sum"}


class MissingColumnError(DataError):
    def __str__(self) -> str:
        return f"{self.args[0]} If it has no header, give the columns' positions, counted from 0."


@dataclasses.dataclass(eq=False)
class Table:
    """Columns by name. A file without a header has the names 0, 1, 2, ..."""

    source: str
    names: list[Column]
    columns: Sequence[Any]  # A file's are `PackedColumn`s; a DataFrame's are arrays.
    row_numbers: Sequence[Any]
    separator: str | None = None
    #: The places of a DataFrame's columns of the type `category`.
    categorical: Collection[int] = ()

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def has_no_header(self) -> bool:
        return self.names == list(range(len(self.names)))

    @functools.cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions = defaultdict(list)
        for i, name in enumerate(self.names):
            positions[name_key(name)].append(i)
        return positions

    def position(self, name: Column) -> int:
        """Where the column is. An exact name wins over one that differs in case or spacing."""
        alike = self._positions.get(name_key(name), [])
        found = [i for i in alike if self.names[i] == name] or alike
        if not found and isinstance(name, int) and -len(self.names) <= name < len(self.names):
            return name % len(self.names)
        if not found:
            problem = f"{self.source} has no column {name!r}. Its columns are {str(self.names)[:500]}."
            raise MissingColumnError(problem)
        if len(found) > 1:
            raise DataError(f"{self.source} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def text(self, name: Column, rows: slice = slice(None)) -> list[str]:
        """A column's cells without the space around them. `NA`, `null` and `007` stay as they are."""
        column = self.columns[self.position(name)]
        cells = column[rows]
        if self.separator is None:
            cells = map(_as_text, cells)
        elif column.is_plain:
            return cells
        return [unicodedata.normalize("NFC", cell.replace("\0", "").strip()) for cell in cells]

    def where(self, index: int, name: Column) -> str:
        return f"{self.source}, row {self.row_numbers[index]}, column {self.names[self.position(name)]!r}"

    def error(self, index: int, name: Column, problem: str) -> DataError:
        return DataError(f"{self.where(index, name)}: {problem}")


def read_table(table: Any, needed: Sequence[Column], *, keep_empty: bool = False) -> Table:
    """Read a file, a DataFrame or a dict of columns that must have the `needed` columns.

    In a file their names also find the header. Positions alone mean that it has none.
    `keep_empty` keeps a file's rows of empty cells, so that predictions line up with them. A blank line
    is never a row.
    """
    if isinstance(table, Table):
        result = table
    elif isinstance(table, str | os.PathLike):
        result = _from_file(Path(table), [name for name in needed if isinstance(name, str)], keep_empty)
    elif isinstance(table, Mapping) or hasattr(table, "columns"):
        result = _from_frame(table)
    else:
        raise ConfigError(f"table must be a file's path or a DataFrame, but is a {type(table).__name__}.")
    positions = [result.position(name) for name in needed]
    if len(set(positions)) < len(positions):
        raise ConfigError(f"The columns {list(needed)} must all be different ones.")
    if not len(result):
        raise DataError(f"{result.source} has no rows of data.")
    return result


def _from_file(path: Path, names: list[str], keep_empty: bool) -> Table:
    lines = read_lines(path)
    layout = find_layout(lines, names)
    header: list[Column] = [name.strip() for name in layout.header[: layout.width]]
    table = Table(str(path), header or list(range(layout.width)), [], [], layout.separator)
    for name in names:  # Before the rows, whose errors would mislead if this is not the header.
        table.position(name)
    numbers: list[int] = []
    table.columns = pack_columns(read_rows(path, lines, layout, keep_empty, numbers))
    table.row_numbers = numbers
    if numbers:
        _refuse_totals(table)
    return table


def _refuse_totals(table: Table) -> None:
    firsts = table.columns[0][:]
    if name_key(firsts[-1]).rstrip(":") in _TOTALS and firsts.count(firsts[-1]) == 1:
        row = [column[-1:][0] for column in table.columns]
        if not any(character.isalpha() for character in "".join(row[1:])):
            raise DataError(
                f"{table.source}, row {table.row_numbers[-1]}: {row} looks like totals. Remove the row."
            )


def _from_frame(frame: Any) -> Table:
    names = list(frame if isinstance(frame, Mapping) else frame.columns)
    values = [column for _, column in frame.items()] if hasattr(frame, "items") else [frame[n] for n in names]
    columns = [np.asarray(column, None if hasattr(column, "dtype") else object) for column in values]
    shapes = {column.shape for column in columns}
    if len(shapes) != 1 or columns[0].ndim != 1:
        raise DataError(f"A table needs flat columns of one length, but these have the shapes {shapes}.")
    names = [name if isinstance(name, int) else str(name).strip() for name in names]
    categorical = [at for at, each in enumerate(values) if str(getattr(each, "dtype", "")) == "category"]
    rows = getattr(frame, "index", range(len(columns[0])))
    return Table("The table", names, columns, rows, categorical=categorical)


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or type(value).__name__ == "NAType" or value != value:  # pandas' NA; NaN and NaT.
        return ""
    # A time's text must not depend on the type or the resolution that it comes in.
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]").item()
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))  # One gap turns a pandas column of ids into floats.
    return str(value)
