"""A sweep's results as a table, a CSV file and TensorBoard's HParams page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jflaxit.logdir import RunFolder
from jflaxit.monitor import summaries
from jflaxit.monitor.events import EventLog
from jflaxit.monitor.table import cell
from jflaxit.parallel.plan import Run
from jflaxit.parallel.record import Record

Row = dict[str, Any]
RESULTS = "results.csv"


def _keys(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list({key: None for row in rows for key in row})


def table(runs: list[Run], records: list[Record]) -> list[Row]:
    """A row for each run, all with the same keys. A name that is taken gets ".1", as in the other logs."""
    taken = {"logdir", "status", "task_id", "seconds", "error"}

    def columns(keys: list[str]) -> dict[str, str]:
        names = {}
        for key in keys:
            name = key
            while name in taken:
                name += ".1"
            taken.add(name)
            names[name] = key
        return names

    swept, results = columns(_keys(run.shown for run in runs)), columns(_keys(r.results for r in records))
    return [
        {"logdir": str(run.logdir), "status": record.status, "task_id": run.params["task_id"]}
        | {name: run.shown.get(key) for name, key in swept.items()}
        | {name: record.results.get(key) for name, key in results.items()}
        | {"seconds": round(record.seconds, 1), "error": record.error}
        for run, record in zip(runs, records, strict=True)
    ]


def write_csv(root: Path, rows: list[Row]) -> None:
    lines = (",".join(map(cell, cells)) + "\n" for cells in [rows[0], *(row.values() for row in rows)])
    RunFolder(root, owner="sweep").write("".join(lines).encode(errors="backslashreplace"), RESULTS)


def _metrics(record: Record) -> dict[str, tuple[str, float]]:
    """The results that are numbers, by their tag in TensorBoard."""
    return {
        key if "/" in key else f"Result/{key}": (key, value)
        for key, value in record.results.items()
        if isinstance(value, int | float)
    }


def write_row(logdir: Path, hparams: Mapping[str, Any], record: Record) -> None:
    """Add to the run's events what its trainer, if it had one, has not logged."""
    events = EventLog(RunFolder(logdir, owner="watcher"))
    events.add(0, summaries.hparams(hparams, []))
    for name, (key, value) in _metrics(record).items():
        if key not in record.curves:
            tag, _, rest = name.partition("/")
            events.add_scalars(tag, np.array([record.step]), {rest: np.array([value])}, chart=False)


def write_columns(root: Path, hparams: list[dict[str, Any]], records: list[Record]) -> None:
    """Name the page's columns. The earlier list is removed, since TensorBoard would keep it."""
    folder = RunFolder(root, owner="sweep-columns")
    folder.rewind(0)
    if tags := _keys(map(_metrics, records)):
        examples = {key: value for row in hparams for key, value in row.items()}
        EventLog(folder).add(0, summaries.hparams(examples, tags)[:1])


def summary(record: Record) -> str:
    """The first few results, for a line of progress."""
    figures = [f"{key}={value:.4g}" for key, value in _metrics(record).values()]
    return " ".join(figures[:4])
