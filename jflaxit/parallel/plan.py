"""From the parameter sets to runs, each with a logdir of its own."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from jflaxit.checks import is_count
from jflaxit.errors import ConfigError
from jflaxit.parallel.identity import digest, shown

#: These say where a run goes and not what it is, so a rerun may change them.
_PLACEMENT = ("task_id", "gpu_ids_abs", "logdir")
_MAX_LABEL_BYTES = 80
_MAX_VALUE_LENGTH = 32
_MARK_LENGTH = 8


@dataclass
class Run:
    params: dict[str, Any]
    digest: str
    #: The swept parameters, as they stand in the table.
    shown: dict[str, Any]

    @property
    def logdir(self) -> Path:
        return Path(self.params["logdir"]).expanduser()


def plan_runs(sets: Iterable[Mapping[str, Any]], root: Path) -> list[Run]:
    if isinstance(sets, Mapping | str) or not isinstance(sets, Iterable):
        raise ConfigError(f"unfixed_params_list must be a list of dicts, got a {type(sets).__name__}.")
    runs = [_checked(params, f"Parameter set {index}") for index, params in enumerate(sets)]
    if not runs:
        raise ConfigError("unfixed_params_list is empty. Give it one dict of parameters for each run.")
    _name_logdirs([run for run in runs if run.params.get("logdir") is None], root)
    _refuse_shared_logdirs(runs, root)
    return runs


def _checked(params: Any, where: str) -> Run:
    if not isinstance(params, Mapping) or not all(isinstance(key, str) for key in params):
        raise ConfigError(f"{where} must be a dict whose keys are text, got {params!r:.80}.")
    if not isinstance(params.get("task_id", []), Hashable):
        raise ConfigError(
            f'{where} needs a number or a name as its "task_id". '
            "Runs with equal task_id go in turn, and others side by side."
        )
    params = {**params, "gpu_ids_abs": (ids := params.get("gpu_ids_abs"))}
    is_list = isinstance(ids, list | tuple | range) and all(is_count(index, 0) for index in ids)
    if not (is_list or ids is None or (isinstance(ids, str) and ids == "all")):
        raise ConfigError(f'{where} has gpu_ids_abs={ids!r}. Give a list such as [0], [], None or "all".')
    if not isinstance(params.get("logdir"), str | os.PathLike | None):
        raise ConfigError(f"{where} has logdir={params['logdir']!r}. Give a path, or leave it out.")
    swept = {key: value for key, value in params.items() if key not in _PLACEMENT}
    try:
        return Run(params, digest(swept), {key: shown(value) for key, value in swept.items()})
    except (TypeError, RecursionError) as error:
        raise ConfigError(
            f"{where} cannot be sent to another process ({error}). Pass plain values, and build the rest "
            "in train_func."
        ) from error


def _name_logdirs(runs: list[Run], root: Path) -> None:
    """`label-mark`. The label is for people; the mark tells runs apart and finds an earlier folder again."""
    earlier = {path.name.rpartition("-")[2]: path.name for path in root.glob("*-*")}
    varying = {key for run in runs for key, value in run.shown.items() if runs[0].shown.get(key) != value}
    repeats: Counter[str] = Counter()
    for run in runs:
        repeats[mark := run.digest[:_MARK_LENGTH]] += 1
        mark += f".{repeats[mark]}" if repeats[mark] > 1 else ""
        label = _label(run.shown)
        if len(label.encode()) > _MAX_LABEL_BYTES:
            label = _label({key: value for key, value in run.shown.items() if key in varying}) or label
        label = label.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore").lstrip(".-") or "run"
        run.params["logdir"] = str(root / earlier.get(mark, f"{label}-{mark}"))


def _label(values: Mapping[str, Any]) -> str:
    def plain(text: Any) -> str:
        return re.sub(r"[^\w.+-]+", "_", str(text)).strip("_")[-_MAX_VALUE_LENGTH:]

    return ",".join(f"{plain(key)}={plain(value)}" for key, value in values.items())


def _refuse_shared_logdirs(runs: list[Run], root: Path) -> None:
    # Without regard to case, as some file systems compare names.
    paths = sorted(
        (Path(str(run.logdir.resolve()).casefold()).parts, index) for index, run in enumerate(runs)
    )
    for (outer, first), (inner, second) in pairwise(paths):
        if inner[: len(outer)] == outer:
            raise ConfigError(
                f"Parameter sets {first} and {second} would share a folder: {runs[first].logdir} and "
                f"{runs[second].logdir}. Give each its own logdir, or leave logdir out."
            )
    for index, run in enumerate(runs):
        if root.resolve().is_relative_to(run.logdir.resolve()):
            raise ConfigError(
                f"Parameter set {index} logs in {run.logdir}, which holds the sweep's own folder {root}. "
                "Give it a folder inside that one or beside it."
            )


def hparams_of(runs: list[Run]) -> list[dict[str, Any]]:
    """Each run's row for TensorBoard, where a column is all numbers, all truth values or all text."""

    def kind(value: Any) -> type:
        is_number = isinstance(value, int | float) and abs(value) < 2**53
        return bool if isinstance(value, bool) else float if is_number else str

    rows = [run.shown | {"task_id": shown(run.params["task_id"])} for run in runs]
    kinds: dict[str, set[type]] = {}
    for row in rows:
        for key, value in row.items():
            kinds.setdefault(key, set()).add(kind(value))
    plain = {key for key, found in kinds.items() if found in ({bool}, {float})}
    return [{key: value if key in plain else str(value) for key, value in row.items()} for row in rows]
