"""Questions about a value that many parts ask."""

from numbers import Integral
from typing import Any

from jflaxit.errors import ConfigError


def is_count(value: Any, minimum: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def checked_count(name: str, value: Any, minimum: int = 1) -> int:
    if not is_count(value, minimum):
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def holds_numbers(array: Any) -> bool:
    """Whether an array can go to a device. bfloat16 has no numeric kind, so the other kinds are listed."""
    return array.dtype.kind not in "OSUMm"
