"""Numbers and dates in cells, as people and spreadsheets write them."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jflaxit.dataset.files.packed import PackedColumn, plain_numbers
from jflaxit.dataset.files.table import Column, Table
from jflaxit.errors import DataError

_GAPS = ("", "?", "-", ".", "NA", "N/A", "#N/A", "NaN", "NULL", "None")
MISSING = frozenset({*_GAPS, *map(str.lower, _GAPS), *map(str.upper, _GAPS), "Null", "Nan"})
_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?) ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '](?=\d))*)(?P<exponent>[eE][-+]?\d+)? ?"
    r"(?P<unit>(?:[^\W\d_]|[%°$€£¥₹])[^\s]{0,9})?"
)
# The digits that are valid with each decimal mark. Some, like 1,234, are valid with both.
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([. ']\d{3})+)(,\d+)?"),
}
_THOUSANDS = re.compile(r"\.\d{3}\b")
_PLAIN_COMMA, _NOT_THOUSANDS = re.compile(r"-?[0-9]+(,[0-9]+)?"), re.compile(r",(?!\d{3}\b)")
_CELLS_FOR_MARK = 200
# Endings that multiply, so that a number without one is on another scale.
_MULTIPLES = ("k", "K", "M", "B", "bn", "mn")
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?!\d)(.*)")
_YEAR_LAST = re.compile(r"(\d\d?[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]|[^\W\d]{3,9}\.? \d\d?, )(\d\d){1,2}\b")
_TABLE_MARKS: WeakKeyDictionary[Table, str | None] = WeakKeyDictionary()
_NUMBER_COLUMNS: WeakKeyDictionary[Table, list[int]] = WeakKeyDictionary()


class _Quantity(NamedTuple):
    negative: bool
    digits: str
    exponent: str
    unit: str
    marks: str  # The decimal marks under which the digits are valid.

    def value(self, mark: str) -> float:
        digits = "".join(c for c in self.digits if c.isdigit() or c == mark).replace(mark, ".")
        return float(f"{'-' * self.negative}{digits}{self.exponent}")


@functools.lru_cache(4096)  # A wide table's columns share their values.
def _quantity(cell: str) -> _Quantity | None:
    match = len(cell) < 100 and _QUANTITY.fullmatch(
        unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    )
    if not match:
        return None
    marks = "".join(mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(match["digits"]))
    negative, unit = "-" in (match["sign"], match["late_sign"]), match["currency"] + (match["unit"] or "")
    return _Quantity(negative, match["digits"], match["exponent"] or "", unit, marks) if marks else None


def _typed_numbers(table: Table, name: Column) -> np.ndarray | None:
    """The values of a column that needs no look at its single cells."""
    column = table.columns[table.position(name)]
    if isinstance(column, PackedColumn):  # Between other separators, a point may group thousands.
        return plain_numbers(column) if table.separator == "," or "." not in column.text else None
    return (
        column.astype(np.float64) if isinstance(column, np.ndarray) and column.dtype.kind in "fiu" else None
    )


def column_kind(table: Table, name: Column) -> tuple[str, str]:
    """What most distinct cells hold ("number", "date", "text" or "empty"), and the numbers' usual unit.

    Most and not all: one typo must give an error, and not turn a column of numbers into categories.
    """
    if table.position(name) in table.categorical:
        return "text", ""
    if (typed := _typed_numbers(table, name)) is not None:
        return "empty" if np.isnan(typed).all() else "number", ""
    cells = [cell for cell in dict.fromkeys(table.text(name)) if cell not in MISSING]
    if not cells:
        return "empty", ""
    cells = cells[:: len(cells) // 1000 + 1]
    if 2 * sum(bool(_YEAR_FIRST.match(cell) or _YEAR_LAST.match(cell)) for cell in cells) > len(cells):
        return "date", ""
    units = Counter(quantity.unit for quantity in map(_quantity, cells) if quantity)
    # A few values with different endings, such as 1st, 2nd and 3rd, are categories. So are codes
    # such as 12ab34cd, whose endings all differ.
    counted = units.total() if len(cells) > 20 >= len(units) else max(units.values(), default=0)
    return ("number", units.most_common(1)[0][0]) if 2 * counted > len(cells) else ("text", "")


def read_numbers(
    table: Table, name: Column, unit: str, decimal: str | None, advice: str = "", had_commas: bool = False
) -> np.ndarray:
    """A column as float64, NaN where a value is missing. A cell may carry `unit`, and no other.

    `had_commas` says that the column had decimal commas in training, which counts where nothing else does.
    """
    values = _typed_numbers(table, name)
    if values is None or (table.separator and (decimal == "," or unit)):
        values = _parse(table, name, unit, decimal, advice, had_commas)
    if len(huge := np.flatnonzero(np.abs(values) > np.finfo(np.float32).max)):
        raise table.error(huge[0], name, f"{values[huge[0]]} is too large. Correct it or leave it empty.")
    return values


def has_decimal_commas(table: Table, name: Column) -> bool:
    first = table.columns[table.position(name)][:_CELLS_FOR_MARK]
    if table.separator is None or not ("," in (text := "\n".join(first)) or _THOUSANDS.search(text)):
        return False
    return (_proven_mark(_quantity(cell.strip()) for cell in first) or _table_mark(table)) == ","


def _parse(
    table: Table, name: Column, unit: str, decimal: str | None, advice: str, had_commas: bool
) -> np.ndarray:
    cells, fallback = table.text(name), "," if had_commas and table.separator not in (None, ",") else None
    text = "\n".join(cells)
    # Between tabs, 1.650 is a thousand and more where the other numbers have decimal commas.
    may_group = table.separator == ";" or (
        table.separator != "," and _THOUSANDS.search(text) and (_table_mark(table) or fallback) == ","
    )
    with suppress(ValueError):  # Plain numbers, ten times as fast.
        if decimal != "." and not unit and "," in text and _has_plain_commas(cells, text):
            return _floats(text.replace(",", ".").split("\n"))
        if (decimal == "." or (decimal is None and not may_group)) and "_" not in text:
            return _floats(cells)
    quantities = {}
    for cell in dict.fromkeys(cells):
        if cell not in MISSING:
            quantity = _quantity(cell)
            if quantity is None or quantity.unit not in ("", unit):
                problem = f"{cell!r} is not a number{f' in {unit}' if unit else ''}."
                raise table.error(cells.index(cell), name, f"{problem} Correct it or leave it empty.{advice}")
            quantities[cell] = quantity
    mark = decimal or _proven_mark(quantities.values()) or _table_mark(table) or fallback
    for cell, quantity in quantities.items():
        if unit in _MULTIPLES and not quantity.unit and quantity.value("."):
            problem = f"{cell!r} stands among numbers in {unit!r}. Write them all out, such as 1200 for 1.2k."
            raise table.error(cells.index(cell), name, problem + advice)
        if mark is None and quantity.value(".") != quantity.value(","):
            if "," in quantity.digits or table.separator == ";":
                problem = f'{cell!r} has two readings. Name the decimal mark: decimal="." or decimal=",".'
                raise table.error(cells.index(cell), name, problem)
        elif mark and mark not in quantity.marks:
            problem = f"{cell!r} does not fit the column's decimal mark {mark!r}. Write all numbers one way."
            raise table.error(cells.index(cell), name, problem)
    known = {cell: quantity.value(mark or ".") for cell, quantity in quantities.items()}
    return np.array([known.get(cell, np.nan) for cell in cells])


def _has_plain_commas(cells: list[str], text: str) -> bool:
    """Whether all are gaps or like 12,5, and some comma cannot be one between thousands."""
    return bool(_NOT_THOUSANDS.search(text)) and all(map(_PLAIN_COMMA.fullmatch, set(cells) - MISSING))


def _floats(cells: list[str]) -> np.ndarray:
    return np.array(["nan" if cell in MISSING else cell for cell in cells], np.float64)


def _proven_mark(quantities: Iterable[_Quantity | None]) -> str | None:
    """The decimal mark of most of the numbers that can be read in one way only."""
    votes = Counter(quantity.marks for quantity in quantities if quantity and len(quantity.marks) == 1)
    return votes.most_common(1)[0][0] if votes else None


def limit_mark_to(table: Table, names: Iterable[Column]) -> None:
    """Only these columns may show the file's decimal mark. In another, 1,2 may be a list of tags."""
    if table not in _NUMBER_COLUMNS:
        _NUMBER_COLUMNS[table] = []
        for name in names:
            with suppress(DataError):  # A column that is needed is reported when it is read.
                _NUMBER_COLUMNS[table].append(table.position(name))


def _table_mark(table: Table) -> str | None:
    """The mark on which a file's columns agree. One program wrote them all."""
    if table.separator is None:
        return None
    if table not in _TABLE_MARKS:
        columns = (table.columns[at] for at in _NUMBER_COLUMNS.get(table, range(len(table.columns))))
        samples = ([cell.strip() for cell in cells[:_CELLS_FOR_MARK]] for cells in columns)
        numbers = ([_quantity(cell) for cell in cells if cell not in MISSING] for cells in samples)
        marks = {_proven_mark(each) for each in numbers if all(each)}
        marks -= {None, table.separator}  # A quoted "1,2" between commas is as likely a list as a number.
        _TABLE_MARKS[table] = marks.pop() if len(marks) == 1 else None
    return _TABLE_MARKS[table]


def read_dates(table: Table, name: Column) -> np.ndarray:
    """A column of dates, with or without times, as days since 1970. NaN where one is missing."""
    cells = table.text(name)
    days = dict.fromkeys(cells, np.nan)
    for cell in days:
        if cell in MISSING:
            continue
        match = _YEAR_FIRST.fullmatch(cell)
        try:
            moment = datetime.fromisoformat("{}-{:0>2}-{:0>2}{}".format(*match.groups()) if match else "")
        except ValueError:
            problem = (
                f"{cell!r} is not a date like 2024-01-31. Write it so, or leave the column out with ignore=."
            )
            raise table.error(cells.index(cell), name, problem) from None
        days[cell] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400
    return np.array([days[cell] for cell in cells])
