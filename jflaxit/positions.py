"""Points in a run: an int stands for its multiples, a list for its members, None for never."""

from collections.abc import Iterable
from typing import Any

from jflaxit.checks import is_count
from jflaxit.errors import ConfigError

Positions = int | tuple[int, ...] | None


def checked_positions(name: str, value: Any) -> Positions:
    if value is None:
        return None
    if is_count(value):
        return int(value)
    members = list(value) if isinstance(value, Iterable) else [value]
    if not all(map(is_count, members)):
        raise ConfigError(
            f"{name} must be a positive integer (its multiples), a list of them, or None; got {value!r}."
        )
    return tuple(sorted(map(int, members)))


def next_position(positions: Positions, after: int) -> int | None:
    """The first position greater than `after`."""
    if isinstance(positions, int):
        return (after // positions + 1) * positions
    return min((position for position in positions or () if position > after), default=None)


def fires_at(positions: Positions, position: int) -> bool:
    return position > 0 and next_position(positions, position - 1) == position
