"""`jflaxit predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from jflaxit.cli.report import one_line_reports


def predict(
    logdir: Annotated[Path, typer.Argument(help="A finished run's folder, or its predictor file.")],
    path: Annotated[Path, typer.Argument(help="An image, a folder, a CSV, a .txt of lines, or a .npy.")],
    column: Annotated[
        str | None, typer.Option(help="The column of texts or image files, if it is not that of training.")
    ] = None,
    root: Annotated[Path | None, typer.Option(help="The folder of the images that a table names.")] = None,
) -> None:
    """Write each input's label and confidence to standard output, as CSV."""
    from jflaxit.predict import Predictor

    with one_line_reports(predict.__annotations__):
        Predictor(logdir).predict(path, column=column, root=root).write_csv(sys.stdout)
