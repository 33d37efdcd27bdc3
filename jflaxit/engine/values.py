"""How the engine tells whether a Python value is still the same, and whose code it is."""

import enum
import functools
import inspect
import random
import sys
import sysconfig
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jflaxit.devices import is_key
from jflaxit.language import names_in

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})

Put = Callable[[Any], None] | None


class Zone(enum.Enum):
    TRAINER = "reached through the trainer's attributes; a hook's assignments are kept"
    OUTSIDE = "globals and closures"
    LIBRARY = "inside another library's objects, which change for their own reasons"


@dataclass
class Leaf:
    """A number or array. With `put`, it can be swapped for an argument of the compiled step."""

    path: str
    value: Any
    put: Put
    is_argument: bool = False


@dataclass
class History:
    """What the engine has learnt about values from one step to the next, by path."""

    last_seen: dict[str, str] = field(default_factory=dict)
    #: Values that have changed, and so are passed as arguments.
    changing: set[str] = field(default_factory=lambda: {"self.step", "self.current_epoch"})
    #: Outside values that tracing itself changes, such as a memo table.
    volatile: set[str] = field(default_factory=set)


class Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def content_of(value: Any) -> str:
    if not isinstance(value, np.ndarray | jax.Array):
        return f"{type(value).__name__} {value!r}"
    if is_key(value):
        value = jax.random.key_data(value)  # type: ignore[arg-type]
    return f"{value.dtype}{value.shape} {zlib.crc32(_bytes_of(value))}"


def _bytes_of(array: Any) -> Any:
    array = np.asarray(array)
    return array.tobytes() if array.dtype.hasobject else array.ravel().view(np.uint8).data


def shapes_of(tree: Any) -> list[Any]:
    return [(np.shape(x), getattr(x, "dtype", type(x))) for x in jax.tree.leaves(tree)]


def random_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return str(generator.bit_generator.state)
    return list(map(content_of, generator.get_state()))


@functools.lru_cache(maxsize=256)
def names_in_class(cls: type) -> frozenset[str]:
    """Those that the user's own methods of a class name."""
    own = (base for base in cls.__mro__ if not base.__module__.startswith("jflaxit."))
    members = (getattr(member, "fget", member) for base in own for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return frozenset(
        name for each in functions if inspect.isfunction(each) for name in names_in(each.__code__)
    )


@functools.lru_cache(maxsize=4096)
def is_library(module_name: str, trainer_class: type) -> bool:
    """Whether a module is someone else's: installed, and not in a package that defines the trainer."""
    package = module_name.partition(".")[0]
    if package == "jflaxit" or package in sys.stdlib_module_names:
        return True
    if any(cls.__module__.partition(".")[0] == package for cls in trainer_class.__mro__):
        return False
    return (getattr(sys.modules.get(module_name), "__file__", None) or "").startswith(_LIBRARY_FOLDERS)


def is_ours(value: Any) -> bool:
    return any(base.__module__.startswith("jflaxit.") for base in type(value).__mro__)


def is_users_object(value: Any, trainer: Any) -> bool:
    """Whether it is an instance, such as a config or a meter, whose attributes are the user's own."""
    cls = type(value)
    is_namespace = cls.__name__ in ("SimpleNamespace", "Namespace")
    return (is_namespace or not is_library(cls.__module__, trainer.__class__)) and not is_ours(value)
