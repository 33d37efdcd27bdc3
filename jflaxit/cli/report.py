"""How the commands tell of results, errors and warnings: a line each, in the terms of the command line."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from jflaxit.errors import JflaxitError

_KEYWORD = re.compile(r"""(?<![\w'(])(\w+)=(?!\w)("[^"\s]*")?""")


def report_validation(trainer: Any) -> None:
    if curves := trainer.history.get("Valid"):
        scores = ", ".join(f"{key} {values[-1]:.4g}" for key, values in curves.items())
        typer.echo(f"Validation after epoch {trainer.current_epoch}: {scores}")


@contextmanager
def one_line_reports(options: Collection[str] = ()) -> Iterator[None]:
    """In messages, a keyword argument that is among `options` is written as the command's option."""

    def as_option(match: re.Match) -> str:
        option = f"--{match[1].replace('_', '-')} {match[2] or ''}".strip()
        return option if match[1] in options else match[0]

    def say(kind: str, message: object) -> None:
        typer.echo(f"{kind}: {_KEYWORD.sub(as_option, ' '.join(str(message).splitlines()))}", err=True)

    def warn(message: object, *details: Any, **more: Any) -> None:
        say("Warning", message)

    with warnings.catch_warnings():
        warnings.showwarning = warn
        try:
            yield
        except BrokenPipeError:
            raise  # The reader, such as `head`, has seen enough. Typer leaves quietly.
        except (JflaxitError, OSError) as error:
            say("Error", error)
            raise typer.Exit(1) from error
