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
Ratio: to the fastest of jdit, Lightning and Keras (for a JAX runner, Keras on the same JAX).
Process: the measured start, first epoch and exit, plus the rest of ten epochs at the steady speed.
Memory: the peak resident size, with the data. Of peak: useful products, against {:,.0f} GFLOP/s."""


def speed(record: Record) -> float:
    return record["samples"] / mean(record["epoch_seconds"])


def _whole_seconds(record: Record) -> float:
    return record["fixed_seconds"] + record["later_samples"] / speed(record)


def _rows(workload: str, records: list[Record], peak_flops: float) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: list(RUNNERS).index(record["runner"])):
        groups[record["runner"], record["jax"]].append(record)
    speeds = {key: median(map(speed, runs)) for key, runs in groups.items()}
    rows: list[tuple[str, ...]] = []
    for (runner, jax), runs in groups.items():
        rivals = [
            value
            for (other, its_jax), value in speeds.items()
            if RUNNERS[other].is_rival and (jax == its_jax or None in (jax, its_jax))
        ]
        own = speeds[runner, jax]
        figures = (
            f"{own:,.0f}",
            f"{own / max(rivals):.2f}" if rivals else "",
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
