"""What code that looks into users' functions and objects must know of deferred and frozen things."""

import builtins
import functools
import inspect
import types
from annotationlib import Format
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

# Python 3.14 has neither. There they are classes without instances.
frozendict: Any = getattr(builtins, "frozendict", type("frozendict", (dict,), {}))
LazyImport: Any = getattr(types, "LazyImportType", type("lazy_import", (), {}))


def is_dict(value: Any) -> bool:
    return isinstance(value, (dict, frozendict))


def signature_of(function: Callable) -> inspect.Signature:
    """Its annotations may name what is imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function names, those of the functions inside it included."""
    nested = (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return tuple(dict.fromkeys(sum(nested, code.co_names)))


def finish_imports(namespace: dict[str, Any], names: Iterable[str]) -> None:
    """Carry out the `lazy import`s among these names of a module, as their first use would."""
    for name in names:
        if type(namespace.get(name)) is LazyImport:
            with suppress(ImportError):  # The code that names it may never run.
                namespace[name] = namespace[name].resolve()


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals that a function names."""
    names, namespace = names_in(function.__code__), function.__globals__
    finish_imports(namespace, names)
    return {name: namespace[name] for name in names if name in namespace}
