"""What code that looks into users' functions and objects must know of deferred and frozen things."""

import builtins
import dis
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
_LOADS_OF_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")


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


def closure_of(function: types.FunctionType) -> list[Any]:
    """Without the variables that have no value yet."""
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def outline_of(function: Callable) -> list[Any]:
    """The names and numbers in a function, which tell one lambda or partial from another."""
    if isinstance(function, functools.partial):
        names, values = outline_of(function.func), [*function.args, *function.keywords.values()]
    elif isinstance(function, types.FunctionType):
        names = [function.__name__, *names_in(function.__code__)]
        values = [each.argval for each in dis.get_instructions(function) if each.opname in _LOADS_OF_LITERALS]
        values += [*(function.__defaults__ or ()), *globals_of(function).values(), *closure_of(function)]
    else:
        return []
    return names + [value for value in values if isinstance(value, int | float)]
