"""The command: runs each missing measurement in a fresh process, then prints the table."""

import json
import math
import subprocess
import sys
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.race.lanes import FailedRun, Lane, environment_for, run_in_turns
from benchmarks.race.report import Record, speed, table
from benchmarks.race.runners import RUNNERS
from benchmarks.race.workloads import WORKLOADS

STEADY_SECONDS = {"cpu": 2.5, "gpu": 1.0}


def call(python: str, module: str, *arguments: object, device: str = "cpu") -> bytes:
    command = [python, "-m", f"benchmarks.race.{module}", *map(str, arguments)]
    return subprocess.check_output(command, env=environment_for(device))


def checked(record: Record, workload: str) -> Record:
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

    def measure_peak(self, python: str, device: str) -> None:
        self.add({"python": python, "device": device} | json.loads(call(python, "peak", device=device)))

    def jax_version(self, python: str, device: str) -> str:
        key = {"python": python, "device": device}
        if not self.having(**key):
            self.measure_peak(python, device)
        return self.having(**key)[0]["jax"]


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
    gpu: Annotated[bool, typer.Option("--gpu", help="Train on the first NVIDIA GPU.")] = False,
) -> None:
    """Race jflaxit against jdit, Lightning, Keras on JAX, a bare Flax loop and a tuned bare PyTorch loop."""
    names, entrants = chosen(workloads, WORKLOADS), chosen(runners, RUNNERS)
    saved, failures, device = Results(results), 0, "gpu" if gpu else "cpu"
    setting = {"scale": scale, "device": device}
    arrays = prepared_arrays(data, results.with_name("race-arrays"))
    # Not resolved: a virtual environment's interpreter is a link to the system's.
    pythons = [sys.executable, *(str(path.absolute()) for path in jax_python or [])]
    with_jax = {saved.jax_version(python, device): python for python in pythons}
    known = len(saved.records)
    entries = [
        (runner, jax, python)
        for runner in entrants
        for jax, python in (with_jax.items() if RUNNERS[runner].uses_jax else [(None, sys.executable)])
    ]
    for turn, workload in product(range(1, rounds + 1), names):
        lanes = []
        # In both directions, so that no runner always follows the same one.
        for runner, jax, python in entries if turn % 2 else reversed(entries):
            key = {"workload": workload, "runner": runner, "jax": jax, "round": turn, **setting}
            if not saved.having(**key):
                lanes.append((key, Lane(python, runner, workload, scale, arrays, device=device)))
        run_in_turns([lane for _, lane in lanes], STEADY_SECONDS[device] * scale)
        for key, lane in lanes:
            try:
                saved.add(record := key | checked(lane.result(), workload))
                outcome = f"{speed(record):,.0f} samples/s"
            except FailedRun as error:
                failures, outcome = failures + 1, f"FAILED. {error}"
            on_jax = f" on JAX {key['jax']}" if key["jax"] else ""
            print(f"Round {turn}, {workload}, {key['runner']}{on_jax}: {outcome}", file=sys.stderr)
    if len(saved.records) > known:
        saved.measure_peak(sys.executable, device)  # The machine may have been busy at the start.
    peak = max(record.get("peak_flops", 0) for record in saved.having(device=device))
    print(table(saved.having(**setting), peak))
    if failures:
        sys.exit(f"{failures} measurements failed and are not in the table. A rerun tries them again.")


if __name__ == "__main__":
    typer.run(race)
