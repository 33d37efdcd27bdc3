"""The command: runs each missing measurement in a fresh process, then prints the table."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.race.report import Record, speed, table
from benchmarks.race.runners import RUNNERS
from benchmarks.race.workloads import WORKLOADS

ROOT = Path(__file__).resolve().parents[2]


class FailedRun(Exception):
    """A process failed, or did other work than it was given."""


def call(python: str, module: str, *arguments: object, folder: str | None = None) -> str:
    """Run a module of this package. Heavy work stays out of this process: children inherit its peak size."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "KERAS_BACKEND": "jax"}
    if folder:  # No cache of compiled code outlives a measurement.
        environment |= {"XDG_CACHE_HOME": folder, "KERAS_HOME": folder}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [python, "-m", f"benchmarks.race.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise FailedRun(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout


def measure(python: str, runner: str, workload: str, scale: float, arrays: Path) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        output, start = Path(folder, "measurement.json"), time.perf_counter()
        call(python, "worker", runner, workload, scale, arrays, output, folder=folder)
        record = {"process_seconds": time.perf_counter() - start} | json.loads(output.read_text())
    if record["parameters"] != (expected := WORKLOADS[workload].parameters):
        raise FailedRun(f"It trained {record['parameters']:,} parameters, but the network has {expected:,}.")
    if not all(map(math.isfinite, record["valid_losses"])):
        raise FailedRun(f"It diverged: its validation losses are {record['valid_losses']}.")
    return record


class Results:
    """A JSON object a line: the measurements, and each interpreter's matrix-product peak."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.records: list[Record] = [json.loads(line) for line in path.read_text().splitlines()]

    def having(self, **fields: object) -> list[Record]:
        return [record for record in self.records if fields.items() <= record.items()]

    def add(self, record: Record) -> None:
        self.records.append(record)
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)

    def jax_version(self, python: str) -> str:
        if not self.having(python=python):
            self.add({"python": python} | json.loads(call(python, "peak")))
        return self.having(python=python)[0]["jax"]


def prepared_arrays(data: Path, folder: Path) -> Path:
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(exist_ok=True)
        call(sys.executable, "data", data, partial)
        partial.rename(folder)
    return folder.resolve()


def chosen(names: str, known: Collection[str]) -> list[str]:
    if unknown := [name for name in names.split(",") if name not in known]:
        raise typer.BadParameter(f"{', '.join(unknown)} is not one of {', '.join(known)}.")
    return names.split(",")


def race(
    data: Annotated[Path, typer.Option(exists=True, file_okay=False, help="A folder with Fashion-MNIST.")],
    workloads: Annotated[str, typer.Option(help="Separated by commas.")] = ",".join(WORKLOADS),
    runners: Annotated[str, typer.Option(help="Separated by commas.")] = ",".join(RUNNERS),
    rounds: Annotated[int, typer.Option(min=0, help="0 only prints the table.")] = 3,
    jax_python: Annotated[
        list[Path] | None, typer.Option(exists=True, help="A further interpreter for the JAX runners.")
    ] = None,
    results: Annotated[
        Path, typer.Option(help="Each measurement is appended to it, and a rerun skips those it has.")
    ] = Path("log/race/results.jsonl"),
    scale: Annotated[float, typer.Option(min=0, help="Multiplies the steps in an epoch.")] = 1.0,
) -> None:
    """Race jflaxit against jdit, Lightning, Keras on JAX, a bare Flax loop and a tuned bare PyTorch loop."""
    names, entrants = chosen(workloads, WORKLOADS), chosen(runners, RUNNERS)
    saved, failures = Results(results), 0
    arrays = prepared_arrays(data, results.with_name("race-arrays"))
    # Not resolved: a virtual environment's interpreter is a link to the system's.
    pythons = [sys.executable, *(str(path.absolute()) for path in jax_python or [])]
    with_jax = {saved.jax_version(python): python for python in pythons}
    lanes = [
        (runner, jax, python)
        for runner in entrants
        for jax, python in (with_jax.items() if RUNNERS[runner].uses_jax else [(None, sys.executable)])
    ]
    for turn, workload in product(range(1, rounds + 1), names):
        # In both directions, so that a drift in the machine's speed favours nobody.
        for runner, jax, python in lanes if turn % 2 else reversed(lanes):
            key = {"workload": workload, "runner": runner, "jax": jax, "round": turn, "scale": scale}
            if saved.having(**key):
                continue
            try:
                record = key | measure(python, runner, workload, scale, arrays)
                saved.add(record)
                outcome = f"{speed(record):,.0f} samples/s, {record['process_seconds']:.1f} s"
            except FailedRun as error:
                failures, outcome = failures + 1, f"FAILED. {error}"
            on_jax = f" on JAX {jax}" if jax else ""
            print(f"Round {turn}, {workload}, {runner}{on_jax}: {outcome}", file=sys.stderr)
    print(table(saved.having(scale=scale), max(record.get("peak_flops", 0) for record in saved.records)))
    if failures:
        sys.exit(f"{failures} measurements failed and are not in the table. A rerun tries them again.")


if __name__ == "__main__":
    typer.run(race)
