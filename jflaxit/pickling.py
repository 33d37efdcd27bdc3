"""Pickles of users' code and objects, for the processes that jflaxit starts."""

import io
from annotationlib import Format, ForwardRef, get_annotations
from types import FunctionType
from typing import Any

import cloudpickle

from jflaxit.language import LazyImport, globals_of


class _NotInstalled:
    """Stands for a lazy import that fails, which is no error until it is used."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> Any:
        raise ImportError(self._message)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(self._message)


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is LazyImport:
            return _NotInstalled, (f"{value!r} cannot be imported.",)
        if isinstance(value, ForwardRef):  # Such as the type of a dataclass's field.
            return str, (value.__forward_arg__,)
        if isinstance(value, FunctionType):
            globals_of(value)  # A script's function travels with its globals, and a lazy import cannot.
            try:
                return super().reducer_override(value)
            except NameError:  # An annotation names what is imported only for a type checker.
                value.__annotations__ = get_annotations(value, format=Format.STRING)
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()
