"""`jflaxit fit`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from jflaxit.cli.report import one_line_reports, report_validation

Name = str | None
Names = list[str] | None
_COLUMNS = ("label", "text", "image", "features", "ignore", "categorical")


def _option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **settings)


def fit(
    path: Annotated[Path, typer.Argument(help="A folder of class folders, or a CSV file.")],
    epochs: Annotated[int | None, Option(min=1, help="By default, those of the data's recipe.")] = None,
    logdir: Annotated[Path | None, Option(help="By default, a new folder under log/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the logdir's or the newest run.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the logdir.")] = False,
    valid_size: Annotated[float | None, Option(min=0, help="The share to validate on: 0.2.")] = None,
    label: Annotated[Name, _option("Tables", 'The column to predict. By default "label".')] = None,
    text: Annotated[Name, _option("Tables", "The column of texts to classify.")] = None,
    image: Annotated[Name, _option("Tables", "The column of image files to classify.")] = None,
    root: Annotated[Path | None, _option("Tables", "Their folder, if it is not the table's.")] = None,
    valid: Annotated[Path | None, _option("Tables", "A table to validate on.")] = None,
    test: Annotated[Path | None, _option("Tables", "A table to test on at the end.")] = None,
    no_header: Annotated[bool, _option("Tables", "Columns are positions, from 0.", "--no-header")] = False,
    class_names: Annotated[Names, _option("Tables", "A class. Repeat it to list them all.")] = None,
    task: Annotated[Name, _option("Numeric tables", "classification or regression.")] = None,
    features: Annotated[Names, _option("Numeric tables", "Use only this column. Repeatable.")] = None,
    ignore: Annotated[Names, _option("Numeric tables", "A column to leave out. Repeatable.")] = None,
    categorical: Annotated[Names, _option("Numeric tables", "A column of categories. Repeatable.")] = None,
    decimal: Annotated[Name, _option("Numeric tables", "The decimal mark, where it is unclear.")] = None,
    pretrained: Annotated[bool, _option("Images", "Fine-tune an ImageNet ResNet.", "--pretrained")] = False,
    backbone: Annotated[Name, _option("Images", "Which one: resnet50, the default, or resnet18.")] = None,
    weights: Annotated[Path | None, _option("Images", "Its safetensors file, for no download.")] = None,
    size: Annotated[int | None, _option("Images", "The side to resize them to.", min=1)] = None,
    flip: Annotated[bool, _option("Images", "Also train on mirror images.", "--flip")] = False,
) -> None:
    """Train a model on your own images, texts or table."""
    given = {
        name: value for name, value in locals().items() if value not in (None, [], "") and value is not False
    }
    options = {name: given[name] for name in given.keys() - {"epochs", "no_header", "backbone", "pretrained"}}
    if no_header:
        if label is None:
            raise typer.BadParameter("--no-header needs the position of --label, counted from 0.")
        options |= {name: _position_of(given[name]) for name in _COLUMNS if name in given}
    if pretrained or backbone or weights:
        options["pretrained"] = backbone or "resnet50"
    if valid_size and valid_size >= 1:
        options["valid_size"] = int(valid_size)
    from jflaxit.trainer.instances.fit import start_fit

    with one_line_reports(fit.__annotations__):
        trainer = start_fit(nepochs=epochs, **options)
    report_validation(trainer)
    typer.echo(f"Use the model with: jflaxit predict {shlex.quote(str(trainer.logdir))} PATH")


def _position_of(column: str | list[str]) -> Any:
    if isinstance(column, list):
        return list(map(_position_of, column))
    if not column.isdecimal():
        raise typer.BadParameter(f"With --no-header, a column is a position counted from 0, not {column!r}.")
    return int(column)
