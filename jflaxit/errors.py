"""The errors that jflaxit raises on purpose. Each message names the cause and the fix."""

import importlib
from types import ModuleType


class JflaxitError(Exception):
    """Base of all of them. The command prints these as one line, without a traceback."""


class ConfigError(JflaxitError, ValueError):
    """An argument has a value that cannot work."""


class DataError(JflaxitError, ValueError):
    """A dataset, or one of its files or values, cannot be used as it is."""


class MissingDataError(JflaxitError, FileNotFoundError):
    """A file that the run needs is not there and could not be fetched."""


class HookError(JflaxitError, RuntimeError):
    """A trainer's hook does something that would give a wrong run."""


class CheckpointError(JflaxitError, ValueError):
    """A weights file or checkpoint does not fit, or cannot be read or written."""


class LogdirError(JflaxitError, FileExistsError):
    """The logdir belongs to another run, or holds a file that this run would replace."""


class DivergedError(JflaxitError, FloatingPointError):
    """A loss became NaN or infinite."""


class MissingExtraError(JflaxitError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, which is not installed. Run: pip install {module.partition('.')[0]} "
            f'(or, in the jflaxit checkout: pip install ".[{extra}]")'
        ) from error
