"""Names and digests of parameters that are the same in every process.

Neither `repr` nor a pickle will do: the first abbreviates arrays and shows addresses, and the second
depends on the order of sets and on where in its file a function stands.
"""

import enum
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from jflaxit.language import globals_of, is_dict

_ATOMS = (type(None), bool, int, float, complex, str, type(...))
_MAX_ITEMS = 32


def digest(value: Any) -> str:
    """Equal for equal values. An object counts by what would be pickled of it."""
    # With the value itself, so that its id is not given to another.
    seen: dict[int, tuple[Any, str]] = {}

    def visit(value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in _ATOMS:
            return ascii(value)
        if id(value) not in seen:
            seen[id(value)] = value, "cycle"
            if isinstance(value, bytes):
                content = b"bytes" + value
            elif is_dict(value):
                content = f"dict{sorted(map(visit, value.items()))}".encode()
            elif isinstance(value, set | frozenset):
                content = f"set{sorted(map(visit, value))}".encode()
            else:
                content = str(list(map(visit, _parts(value)))).encode()
            seen[id(value)] = value, hashlib.sha256(content).hexdigest()
        return seen[id(value)][1]

    return visit([value])


def _parts(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return ["sequence", *value]
    if isinstance(value, os.PathLike):
        return ["path", os.fspath(value)]
    if isinstance(value, ModuleType):
        return ["module", value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if _is_importable(value):
        return [value.__module__, value.__qualname__]
    if isinstance(value, type):
        members = {name: _unwrapped(member) for name, member in vars(value).items()}
        members.pop("__annotate_func__", None)  # It encloses the whole class, with its line number.
        return [value.__module__, value.__qualname__, value.__bases__, _settings_among(members)]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
    reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    return [list(part) if index > 2 and part else part for index, part in enumerate(reduced[:5])]


def _is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    return module not in (None, "__main__") and getattr(sys.modules.get(str(module)), name, None) is value


def _unwrapped(member: Any) -> Any:
    """The function that was written in a class, without what a decorator or the trainer's type adds."""
    member = member.fget if isinstance(member, property) else member
    member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    return inspect.unwrap(member) if isinstance(member, FunctionType) else member


def _settings_among(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Constants, short sequences of them, functions and classes: not data or state."""

    def is_constant(value: Any) -> bool:
        is_short = type(value) in (list, tuple) and 0 < len(value) <= _MAX_ITEMS
        return all(map(is_constant, value)) if is_short else isinstance(value, _ATOMS)

    return {
        name: value
        for name, value in values.items()
        if isinstance(value, FunctionType | type) or (is_constant(value) and not str(name).startswith("__"))
    }


def _function_parts(function: FunctionType) -> list[Any]:
    """Its code, the values bound to it, and the settings among its globals or in a config there."""
    code, used = function.__code__, globals_of(function)
    settings = _settings_among(used)
    for name, value in used.items():
        if name not in settings and not isinstance(value, ModuleType):
            held = value if is_dict(value) else getattr(value, "__dict__", {})
            named = (key for key in (*code.co_names, *code.co_consts) if isinstance(key, str) and key in held)
            settings[name] = _settings_among({key: held[key] for key in named})
    enclosed = inspect.getclosurevars(function).nonlocals
    return [code, function.__defaults__, function.__kwdefaults__, enclosed, settings]


def describe_function(build: Callable) -> tuple[str, str]:
    """Which function this is, as "file:name", and a digest that changes when it is edited."""
    function: Any = build
    bound = []
    while isinstance(function, partial):
        bound.append((function.args, function.keywords))
        function = function.func
    function = function.__func__ if isinstance(function, MethodType) else function
    named = function if hasattr(function, "__qualname__") else type(function)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    parts = _function_parts(function) if isinstance(function, FunctionType) else function
    return f"{Path(file).stem if file else named.__module__}:{named.__qualname__}", digest([parts, bound])


def shown(value: Any) -> bool | int | float | str | None:
    """A parameter as it stands in a table or a folder's name."""
    if isinstance(value, enum.Enum):
        return value.name
    if hasattr(value, "dtype") and getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(str(shown(item)) for item in value) + "]"
    if not isinstance(value, str):
        value = getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))
    return value.encode(errors="backslashreplace").decode()
