"""Argument checks that the loader and the factories share."""

from numbers import Integral
from typing import Any

from jflaxit.errors import ConfigError


def whole_number(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ConfigError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)
