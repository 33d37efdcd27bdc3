"""Turn class names into ids."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jflaxit.dataset.files.delimited import name_key
from jflaxit.dataset.files.table import Column, Table
from jflaxit.errors import ConfigError, DataError

MOST_NUMBERED_CLASSES = 20
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_AMOUNT = re.compile(r"(\D*?)-?(\d+)[\d.,]*(\D*)")
_WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)(?:[.,]0{1,2}|\.0{4,})")  # Not 1,000 or 1.000.


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Alphabetical order, or numerical if all are numbers, so that the label 10 gets the id 10."""
    ordered = sorted(set(names))
    return sorted(ordered, key=float) if all(map(_NUMBER.fullmatch, ordered)) else ordered


def _without_decimals(cell: str) -> str:
    match = _WHOLE_WITH_DECIMALS.fullmatch(cell)
    return match[1] if match else cell


def spelling_key(cell: str) -> str:
    """Equal for `Cat`, `cat` and `cat.`. Single letters keep their case, as in a set of characters."""
    return _without_decimals(cell) if len(cell) < 2 else _without_decimals(name_key(cell).rstrip("."))


def two_spellings(names: Iterable[str]) -> tuple[str, str] | None:
    """The first pair of names that differ only in how they are written, the earlier one first."""
    spellings: dict[str, str] = {}
    for name in names:
        if (earlier := spellings.setdefault(spelling_key(name), name)) != name:
            return earlier, name
    return None


def _labels(table: Table, column: Column) -> list[str]:
    cells = table.text(column)
    if "" in cells:
        raise table.error(cells.index(""), column, "the label is empty. Fill it in or remove the row.")
    names = {cell: _without_decimals(cell) for cell in set(cells)}
    return [names[cell] for cell in cells]


def mostly_differ(cells: Collection[str]) -> bool:
    return len(set(cells)) > max(20, len(cells) // 2)


def _are_amounts_in_words(names: Collection[str]) -> bool:
    """Such as `Rs. 5123` or `1002 sq ft`, but neither `Class 7` of a numbered series nor the code `E11`."""
    matches = [match for match in map(_AMOUNT.fullmatch, names) if match]
    wordings = Counter((match[1], match[3]) for match in matches)
    if not wordings:
        return False
    (before, after), count = wordings.most_common(1)[0]
    numbers = {float(match[2]) for match in matches}
    is_series = len(numbers) == len(matches) and max(numbers) - min(numbers) < 2 * len(numbers)
    return 2 * count > len(names) and bool(re.search(r"[ .$€£¥₹]", before + after)) and not is_series


def find_classes(table: Table, column: Column, given: Sequence[object] | None) -> list[str]:
    """The names that the user gave, or else those in the column, refusing what looks like a slip."""
    if given is not None:
        names = [str(name) for name in given]
        if isinstance(given, str) or len(set(names)) < max(len(names), 2):
            raise ConfigError(f"class_names must be a list of two or more different names, not {given!r}.")
        return names
    labels = _labels(table, column)
    counts = Counter(labels)

    def slip(name: str, problem: str) -> DataError:
        advice = "If it is a class of its own, list all classes in class_names=."
        return table.error(labels.index(name), column, f"the label {name!r} {problem} {advice}")

    if pair := two_spellings(name for name, _ in counts.most_common()):
        usual, other = pair
        raise slip(other, f"is written {usual!r} elsewhere. Spell it one way.")
    words = [name for name in counts if not _NUMBER.fullmatch(name)]
    if len(words) == 1 and len(counts) > 2 and counts[words[0]] * 10 <= len(labels):
        raise slip(words[0], "is not a number, as all others are. Correct it or remove the row.")
    hardly_repeat = 5 * len(counts) > len(labels)
    are_amounts = (
        hardly_repeat and _are_amounts_in_words(counts) if words else any("." in name for name in counts)
    )
    if mostly_differ(labels) or (len(counts) > MOST_NUMBERED_CLASSES and are_amounts):
        problem = (
            "texts that look like amounts or names. Write amounts as plain numbers, or group them"
            if words
            else "numbers that look like amounts. Group them"
        )
        raise slip(labels[0], f"is one of {len(counts)} {problem} into classes.")
    lone = [name for name, count in counts.items() if count == 1]
    if isinstance(table.names[0], int) and table.separator and lone == labels[:1] and len(counts) > 2:
        raise slip(labels[0], "looks like a header. Give the columns' names, not their positions.")
    if len(counts) < 2:
        raise table.error(0, column, f"every row has the label {labels[0]!r}. Two classes are the least.")
    return sorted_classes(counts)


def class_ids(table: Table, column: Column, classes: Sequence[str]) -> np.ndarray:
    labels = _labels(table, column)
    ids = {_without_decimals(name): i for i, name in enumerate(classes)}
    try:
        return np.array([ids[label] for label in labels], np.int32)
    except KeyError as error:
        raise table.error(
            labels.index(error.args[0]), column, unknown_class(error.args[0], classes)
        ) from None


def unknown_class(name: str, classes: Sequence[str]) -> str:
    known = ", ".join(classes[:30]) + ", ..." * (len(classes) > 30)
    return f"{name!r} is not a class of the training set ({known}). Correct it, or add it to training."
