"""The Markdown table of a results file."""

from collections import defaultdict
from statistics import mean, median
from typing import Any

from benchmarks.race.runners import RUNNERS
from benchmarks.race.workloads import WORKLOADS

Record = dict[str, Any]
COLUMNS = ("Workload", "Runner", "JAX", "Samples/s", "Ratio", "Process, s", "Memory, MB", "Of peak", "Runs")
LEGEND = """\
Medians. Samples/s: training samples over the time of the epochs after the first, with validation and logging.
Ratio: to the fastest of jdit, Lightning and Keras in the same round
(for a JAX runner, Keras on the same JAX).
Process: the measured start, first epoch and exit, plus the rest of ten epochs at the steady speed.
Memory: the peak resident size, with the data. Of peak: useful products, against {:,.0f} GFLOP/s."""


def speed(record: Record) -> float:
    return record["samples"] / mean(record["epoch_seconds"])


def _whole_seconds(record: Record) -> float:
    return record["fixed_seconds"] + record["later_samples"] / speed(record)


def _fastest_rival(run: Record, records: list[Record]) -> float:
    """In the same round, since the machine's speed changes between rounds."""
    rivals = (each for each in records if RUNNERS[each["runner"]].is_rival and each["round"] == run["round"])
    comparable = (each for each in rivals if None in (run["jax"], each["jax"]) or run["jax"] == each["jax"])
    return max(map(speed, comparable), default=0)


def _rows(workload: str, records: list[Record], peak_flops: float) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: list(RUNNERS).index(record["runner"])):
        groups[record["runner"], record["jax"]].append(record)
    rows: list[tuple[str, ...]] = []
    for (runner, jax), runs in groups.items():
        ratios = [speed(run) / best for run in runs if (best := _fastest_rival(run, records))]
        own = median(map(speed, runs))
        figures = (
            f"{own:,.0f}",
            f"{median(ratios):.2f}" if ratios else "",
            f"{median(map(_whole_seconds, runs)):.1f}",
            f"{median(run['peak_bytes'] for run in runs) / 1e6:,.0f}",
            f"{own * runs[0]['flops_per_sample'] / peak_flops:.0%}",
        )
        rows.append((workload, runner, jax or "", *figures, str(len(runs))))
    return rows


def table(measurements: list[Record], peak_flops: float) -> str:
    rows: list[tuple[str, ...]] = [COLUMNS, ("---",) * 3 + ("--:",) * (len(COLUMNS) - 3)]
    for name in WORKLOADS:
        rows += _rows(name, [record for record in measurements if record["workload"] == name], peak_flops)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n" + LEGEND.format(peak_flops / 1e9)
