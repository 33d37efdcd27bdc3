"""Recognize the columns that only name their rows. In a table sorted by class, they give the label away."""

import re

from jflaxit.dataset.files.cells import MISSING, column_kind
from jflaxit.dataset.files.labels import mostly_differ
from jflaxit.dataset.files.table import Column, Table

# Each is matched against a name's words, in lower case with a space between them.
_ID = re.compile(r"(.* )?(id|uuid|guid)|id .*|index|unnamed \d+|row ?number")
_MAYBE_ID = re.compile(
    r"(.* )?(index|idx|no|nr|num|number|#|row|key|serial|sn|sno)"
    r"|(?!(.* )?(\w*paid|aid|bid|acid|grid|lipid|fluid|liquid|solid|covid|valid)$).*id"
)
_TIME = re.compile(
    r"(.* )?(time|date|year|quarter|month|week|day|hour|minute|second|period|step|epoch).*|t|age"
)
_WHOLE = re.compile(r"(\d{1,18})(\.0+)?")
_FRACTION = re.compile(r"[.,]\d*[1-9]")
# Of a column's cells. Real files have a few doubled rows, and gaps where rows were deleted.
_NEARLY_ALL = 0.9
_FEW_ROWS, _MOST_GROUPS, _CELLS_LOOKED_AT = 20, 100, 200


def _words(name: Column) -> str:
    return " ".join(re.findall(r"[^\W_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()))


def is_id(table: Table, name: Column) -> bool:
    """Whether its numbers are ids. The less its name says so, the more its cells have to."""
    words = _words(name)
    first = [cell for cell in table.text(name, slice(_CELLS_LOOKED_AT)) if cell not in MISSING]
    repeats = 2 * len(set(first)) < len(first)  # Saves reading most columns whole.
    if any(map(_FRACTION.search, first)) or (repeats and not _ID.fullmatch(words)):
        return False
    cells = table.text(name)
    distinct = set(cells)
    gaps = sum(map(cells.count, distinct & MISSING))
    distinct -= MISSING
    are_unique = len(distinct) >= max(2, _NEARLY_ALL * (len(cells) - gaps))
    if _ID.fullmatch(words):  # A few that repeat, as shops do, say something about a row.
        return are_unique or mostly_differ(cells) or len(distinct) > _MOST_GROUPS
    if not are_unique or _TIME.fullmatch(words):
        return False
    if _MAYBE_ID.fullmatch(words):
        return True
    numbers = [int(match[1]) for match in map(_WHOLE.fullmatch, distinct) if match]
    # Alone beside the label, a count from 0 or 1 is the x of a curve.
    may_count = len(table.names) > 2 and len(numbers) == len(distinct) > _FEW_ROWS
    return may_count and min(numbers) <= 1 and len(numbers) >= _NEARLY_ALL * max(numbers)


def is_identifier(table: Table, name: Column) -> bool:
    """Whether it names its rows, by a number or by text of their own."""
    if _ID.fullmatch(_words(name)):
        return True
    kind = column_kind(table, name)[0]
    return mostly_differ(table.text(name)) if kind == "text" else kind == "number" and is_id(table, name)
