"""Split a CSV-like file into its header and rows."""

import csv
import functools
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet

from jflaxit.errors import DataError, MissingDataError

SEPARATORS = ("\t", ";", "|", ",")  # A tie goes to the one least likely to stand inside a cell.
HEADER_SEARCH_LINES = 100
# What editors and spreadsheets save. Rarer encodings would only add wrong guesses.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs"),
)
_NOT_TEXT = (
    ".xlsx",
    ".xlsm",
    ".xls",
    ".ods",
    ".numbers",
    ".parquet",
    ".feather",
    ".gz",
    ".zip",
    ".json",
    ".jsonl",
)


class Layout(NamedTuple):
    separator: str
    header: list[str]  # Empty for a file without one.
    width: int  # Up to the last named column.
    lines_above: int  # Of the first data row.


def name_key(name: object) -> str:
    """A name without the differences that nobody means: letter case, spacing, the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def read_lines(path: Path) -> list[str]:
    if not path.is_file():
        raise MissingDataError(f"There is no file {path.absolute()}. Check the path.")
    advice = "Save it as CSV in UTF-8, or read it with pandas and pass the DataFrame."
    if path.suffix.lower() in _NOT_TEXT:
        raise DataError(f"{path} is not a CSV file. {advice}")
    raw = path.read_bytes()
    encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise DataError(f"{path} is not text in a known encoding. {advice}")
    try:
        text = raw.decode(encoding).replace("\0", "")
    except UnicodeError as error:
        raise DataError(f"{path} holds damaged text ({error}). {advice}") from error
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Export it again.")
    csv.field_size_limit(2**31 - 1)  # By default a cell of over 128 KiB, such as a long document, fails.
    return io.StringIO(text, newline=None).readlines()


def find_layout(lines: list[str], names: Sequence[str]) -> Layout:
    """Find the separator and the header: the row near the top that holds most of `names`.

    Of several, the fullest wins, since a title may repeat a name. Without names the file has no header.
    """
    wanted = {name_key(name) for name in names}
    candidates: list[tuple[tuple[int, ...], Layout]] = []
    for separator in SEPARATORS:
        reader = csv.reader(lines[:HEADER_SEARCH_LINES], delimiter=separator, skipinitialspace=True)
        rows = [(cells, reader.line_num) for cells in reader if _filled_width(cells)] or [([], 0)]
        usual, count = Counter(len(cells) for cells, _ in rows).most_common(1)[0]
        evenness = count * 100 // len(rows) if usual > 1 else 0
        if not names:
            width = max(_filled_width(cells) for cells, _ in rows if len(cells) == usual)
            candidates.append(((evenness,), Layout(separator, [], width, 0)))
            continue
        for cells, end in rows:
            keys = [name_key(cell) for cell in cells if cell.strip()]
            # With no name found, this picks the row that an error should show as the header.
            found = len(wanted.intersection(keys))
            # pandas leaves its index without a name, and a row that holds the label's name must not win.
            unnamed = next(i for i, cell in enumerate(cells) if cell.strip()) if len(keys) > 1 else 0
            score = (found, len(keys) + unnamed) if found else (0, evenness * (len(cells) == usual))
            candidates.append((score, Layout(separator, cells, _filled_width(cells), end)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def read_rows(
    path: Path, lines: list[str], layout: Layout, keep_empty: bool, numbers: list[int]
) -> Iterator[list[str]]:
    """The data rows, each of the header's width. `numbers` gets theirs, as a spreadsheet counts them."""
    for number, cells in enumerate(_records(lines, layout), layout.lines_above + 1):
        if cells is None:
            raise DataError(
                f'{path}, row {number}: a quote (") is left open, so the end of the cell is unclear. '
                'Put the whole cell in quotes and double those inside it ("").'
            )
        is_row = any(map(str.strip, cells)) or (keep_empty and len(cells) >= layout.width > 0)
        if not is_row or cells == layout.header:  # Joined files repeat their header.
            continue
        if len(cells) > layout.width and _filled_width(cells) <= layout.width:
            del cells[layout.width :]
        if len(cells) != layout.width:
            raise DataError(
                f"{path}, row {number}, column {min(len(cells), layout.width) + 1}: the row has "
                f"{len(cells)} cell(s) where the table has {layout.width}: {str(cells)[:200]}. Put quotes "
                f"around a cell that holds {layout.separator!r}, and remove lines that are not data."
            )
        numbers.append(number)
        yield cells


def _filled_width(cells: list[str]) -> int:
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _records(lines: list[str], layout: Layout) -> Iterator[list[str] | None]:
    """Standard CSV records, except that a stray quote never swallows the lines after it."""
    start = layout.lines_above

    @functools.cache
    def edge_cells(side: int) -> set[str]:
        """The first (0) or last (-1) cells of the lines that hold no quote."""
        return {line.split(layout.separator)[side].strip() for line in lines if '"' not in line} - {""}

    while start < len(lines):
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=layout.separator, skipinitialspace=True, strict=True)
        done = 0
        try:
            for cells in reader:
                doubtful = reader.line_num > done + 1 or len(cells) < layout.width
                if doubtful and _are_plain_rows(
                    lines[start + done : start + reader.line_num], layout, edge_cells
                ):
                    break
                yield cells
                done = reader.line_num
            else:
                return
        except csv.Error:
            pass
        # The last line that the quote reached may open a proper cell, so the reader starts again there.
        end = max(reader.line_num - 1, done + 1)
        yield from (_lone_line(line, layout) for line in lines[start + done : start + end])
        start += end


def _are_plain_rows(span: list[str], layout: Layout, edge_cells: Callable[[int], set[str]]) -> bool:
    """Whether the lines that two quotes join are more likely rows of their own."""
    separator, lines = layout.separator, [line for line in span if line.strip()]
    if layout.width == 1 or any(line.count(separator) < layout.width - 1 for line in lines):
        return False
    if separator == "\t":  # Most tab-separated files never quote, and prose holds no tabs.
        return True
    if len(lines) < 2 or any(line.count(separator) >= layout.width for line in lines):
        return False
    # Prose does hold commas, so ask for more: the label of other rows, right at the first line break.
    label_last = lines[0].split(separator)[-1].strip() in edge_cells(-1)
    return label_last or all(line.split(separator)[0].strip() in edge_cells(0) for line in lines[:2])


def _lone_line(line: str, layout: Layout) -> list[str] | None:
    """The cells of a line that breaks CSV's rules for quotes, or None if it can be read in several ways."""
    separator = layout.separator
    tidy = re.sub(f'" +(?={re.escape(separator)}|$)', '"', line)
    try:
        cells = next(csv.reader([tidy], delimiter=separator, skipinitialspace=True, strict=True))
        if len(cells) >= layout.width:
            return cells
    except csv.Error:
        pass
    cells = line.rstrip("\n").split(separator)
    return cells if separator == "\t" or all(cell.count('"') % 2 == 0 for cell in cells) else None
