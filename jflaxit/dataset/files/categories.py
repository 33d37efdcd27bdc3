"""Find the categories of training again, in a table that pandas or a spreadsheet has retyped."""

import re
from collections import Counter, defaultdict
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from jflaxit.dataset.files.labels import spelling_key
from jflaxit.dataset.files.table import Column, Table

MAX_CATEGORIES = 100
# What `pandas.read_csv` turns into NaN.
_READ_AS_NAN = frozenset(
    {"", "NA", "N/A", "n/a", "#NA", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"}
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?")


def category_keys(table: Table, name: Column) -> np.ndarray:
    cells = table.text(name)
    keys = {cell: spelling_key(cell) for cell in set(cells)}
    return np.array([keys[cell] for cell in cells], object)


def learn_categories(table: Table, name: Column, training: np.ndarray) -> dict[str, Any]:
    """The commonest of the `training` keys, and in "nan" those that a NaN may stand for."""
    cells = _typed_cells(table, name)
    had_nan = ("", "nan") in cells
    as_nan = {""} if had_nan else {spelling_key(cell) for cell, _ in cells if cell in _READ_AS_NAN}
    categories = sorted(key for key, _ in Counter(training).most_common(MAX_CATEGORIES))
    return {"categories": categories, "nan": sorted(as_nan), "had_nan": had_nan}


def one_hot(table: Table, column: dict[str, Any]) -> np.ndarray:
    """An unknown category is all zeros."""
    places = {category: i for i, category in enumerate(column["categories"])}
    if places.keys() <= {"false", "true"}:  # Another program may write the same flags as numbers.
        places = {"0": places.get("false", -1), "1": places.get("true", -1)} | places
    alike = defaultdict(list)
    for category in places:
        alike[_loosely(category)].append(category)
    cells, found = _typed_cells(table, column["name"]), {}
    for cell, form in dict.fromkeys(cells):
        key = spelling_key(cell)
        meant = alike.get(_loosely(key), [])
        if form == "nan":
            meant = column.get("nan", meant)
        elif form == "text" and (key in places or len(meant) != 1):
            meant = [""] if column.get("had_nan") and key not in places and cell in _READ_AS_NAN else [key]
        if len(meant) > 1:
            problem = (
                f"{cell or 'NaN'} may stand for any of training's categories {meant}. Pass the file itself, "
                "or read it with pandas.read_csv(path, dtype=str, keep_default_na=False)."
            )
            raise table.error(cells.index((cell, form)), column["name"], problem)
        found[cell, form] = places.get(meant[0], -1) if meant else -1
    ids = np.array([found[cell] for cell in cells])
    return (ids[:, None] == np.arange(len(column["categories"]))).astype(np.float32)


def _loosely(key: str) -> str | Decimal:
    """Equal for `01234` and `1234`, and for `M` and `m`."""
    return Decimal(key) if _NUMBER.fullmatch(key) else key.casefold()


def _typed_cells(table: Table, name: Column) -> list[tuple[str, str]]:
    """Each cell's text and form. A "number" or a "nan" has lost the way it was written; "text" has not."""
    cells = table.text(name)
    values = cells if table.separator else table.columns[table.position(name)]
    return [(cell, _form(value, cell)) for cell, value in zip(cells, values, strict=True)]


def _form(value: Any, cell: str) -> str:
    if isinstance(value, str) or value is None:
        return "text"
    return "nan" if not cell else "number" if isinstance(value, Real) else "text"
