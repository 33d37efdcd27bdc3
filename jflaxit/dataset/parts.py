"""Look inside a dataset for what decides how it is read: torchvision, and random generators."""

import inspect
import random
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jflaxit.dataset.collate import is_a
from jflaxit.language import closure_of, globals_of, is_dict

_MAX_PARTS = 4096
# A long container holds samples, not transforms.
_ITEMS_PER_CONTAINER = 64
_SEEDING_THEMSELVES = ("grain.", "datasets.iterable_dataset")
_ENTRY_POINTS = ("__getitem__", "__iter__", "take_batch")


def parts_of(dataset: Any, closed: tuple[str, ...] = ()) -> list[Any]:
    """The objects that a dataset holds or that its code names, nearest first.

    It does not look inside objects of the modules in `closed`.
    """
    parts, seen, queue = [], {id(dataset)}, deque([dataset])
    while queue:
        parts.append(queue.popleft())
        if str(type(parts[-1]).__module__).startswith(closed):
            continue
        for child in _children(parts[-1]):
            if id(child) not in seen and len(seen) < _MAX_PARTS:
                seen.add(id(child))
                queue.append(child)
    return parts


def _children(part: Any) -> Iterator[Any]:
    if isinstance(part, list | tuple):
        yield from part[:_ITEMS_PER_CONTAINER]
    elif is_dict(part):
        yield from islice(part.values(), _ITEMS_PER_CONTAINER)
    elif isinstance(part, partial):
        yield from (part.func, part.args, part.keywords)
    elif isinstance(part, MethodType):
        yield from (part.__func__, part.__self__)
    elif isinstance(part, FunctionType):
        yield from _named_by(part)
    elif not isinstance(part, ModuleType | type):
        yield from getattr(part, "__dict__", {}).values()
        for name in (*_ENTRY_POINTS, "__call__"):
            method = getattr(type(part), name, None)
            if isinstance(method, FunctionType):
                yield method
                yield from (inspect.getattr_static(part, used, None) for used in method.__code__.co_names)


def _named_by(function: FunctionType) -> Iterator[Any]:
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from closure_of(function)
    for value in globals_of(function).values():
        # A function of another module is a library's: it counts, but what it uses does not.
        foreign = isinstance(value, FunctionType) and value.__module__ != function.__module__
        yield inspect.getmodule(value) if foreign else value


def held_generators(dataset: Any) -> list[Any]:
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    parts = parts_of(dataset, closed=_SEEDING_THEMSELVES)
    return [part for part in parts if type(part) in kinds or is_a(part, "torch", "Generator")]


def uses_torchvision(dataset: Any) -> bool:
    parts = parts_of(dataset)
    return any(module.partition(".")[0] == "torchvision" for part in parts for module in _modules_of(part))


def _modules_of(part: Any) -> list[str]:
    if isinstance(part, ModuleType):
        return [part.__name__]
    if isinstance(part, FunctionType):
        return [part.__module__ or ""]
    return [str(kind.__module__) for kind in (part if isinstance(part, type) else type(part)).__mro__]
