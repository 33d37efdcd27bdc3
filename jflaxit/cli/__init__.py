"""The `jflaxit` command. It only parses and calls."""

import enum
import shlex
from pathlib import Path
from typing import Annotated

import typer

from jflaxit.cli.cache import use_compilation_cache
from jflaxit.cli.fit import fit
from jflaxit.cli.predict import predict
from jflaxit.cli.report import one_line_reports, report_validation

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_STARTERS = {
    "fashion-class": "start_fashionClassTrainer",
    "fashion-autoencoder": "start_fashionAutoencoderTrainer",
    "fashion-gan": "start_fashionGenerateGanTrainer",
    "cifar-pix2pix": "start_cifarPix2pixGanTrainer",
    "fashion-sweep": "start_fashionClassParallelTrainer",
}
Instance = enum.StrEnum("Instance", {name: name for name in _STARTERS})  # type: ignore[misc]


@app.callback()
def main() -> None:
    """Object-oriented trainer templates for JAX."""
    use_compilation_cache()


@app.command()
def run(
    name: Annotated[Instance, typer.Argument(help="The ready trainer to run.")],
    epochs: Annotated[int | None, typer.Option(min=1, help="By default, those of its recipe.")] = None,
    logdir: Annotated[Path | None, typer.Option(help="By default, a new folder under log/.")] = None,
    data: Annotated[Path | None, typer.Option(help="Where the dataset is, or is downloaded to.")] = None,
    sample: Annotated[bool, typer.Option("--sample", help="Use the small sample in the package.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the logdir's or the newest run.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in the logdir.")] = False,
) -> None:
    """Train one of the ready trainers."""
    if sample and data:
        raise typer.BadParameter("Give --sample or --data, not both.")
    from jflaxit.trainer import instances

    given = {key: value for key, value in {"nepochs": epochs, "data": data}.items() if value is not None}
    with one_line_reports():
        start = getattr(instances, _STARTERS[name])
        trainer = start(logdir=logdir, sample=sample, resume=resume, overwrite=overwrite, **given)
    if name != "fashion-sweep":
        report_validation(trainer)
    typer.echo(f"See the curves with: tensorboard --logdir {shlex.quote(str(trainer.logdir))}")


app.command()(fit)
app.command()(predict)
