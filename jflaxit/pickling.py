"""Pickles of users' code and objects, for the processes that jflaxit starts."""

import io
from types import FunctionType
from typing import Any

import cloudpickle

from jflaxit.language import globals_of


class Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            globals_of(value)  # A script's function travels with its globals, and a lazy import cannot.
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    with io.BytesIO() as file:
        Pickler(file).dump(value)
        return file.getvalue()
