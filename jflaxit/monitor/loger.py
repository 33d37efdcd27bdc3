"""A run's CSV files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jflaxit.logdir import RunFolder
from jflaxit.monitor.gate import Gate, gated
from jflaxit.monitor.table import Table, cell, cells
from jflaxit.monitor.values import series

FIXED_COLUMNS = ("step", "current_epoch")


class Loger:
    """Writes one CSV file per tag, with the columns `step`, `current_epoch`, then the logged keys.

    Nothing is created before the first write, and each write is in its file when the call returns.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(logdir, owner="loger")
        self.logdir = self._folder.root
        self.gate = Gate()
        self._tables: dict[Path, Table] = {}
        self._paths: dict[str, Path] = {}
        #: By tag, what `write` was last given.
        self.latest: dict[str, Mapping[str, Any] | None] = {}

    def write(self, step: int, current_epoch: int, var_dic: Mapping[str, Any] | None, tag: str) -> None:
        """Add a row to `TAG.csv`."""
        self.latest[tag] = var_dic
        if var_dic is not None:
            self._add(tag, _row(step, current_epoch, var_dic))

    @gated
    def _add(self, tag: str, row: dict[str, Sequence[str]]) -> None:
        self._table(tag).extend(row)

    @gated
    def write_rows(self, tag: str, steps: Any, current_epoch: int, columns: Mapping[str, Any]) -> None:
        """Add a row to `TAG.csv` for each of `steps`; `columns` holds a 1-D array per key."""
        steps, arrays = series(tag, steps, columns)
        if len(steps):
            values = {key: cells(array) for key, array in arrays.items()}
            self._table(tag).extend(_columns(cells(steps), current_epoch, values))

    @gated
    def regist_config(self, name: str, config: Mapping[str, Any], step: int, current_epoch: int) -> None:
        """Add a row to `NAME.csv` unless `config` equals the last one there."""
        table, row = self._table(name), _row(step, current_epoch, config)
        if not table.ends_with(row, ignore=len(FIXED_COLUMNS)):
            table.extend(row)

    def position(self) -> dict[str, Any]:
        """Where every file ends now, in JSON's types, for `rewind`."""
        tables = {path.name: self._table_at(path) for path in self._folder.claimed()}
        return {
            "manifest": self._folder.position(),
            "tables": {name: [len(table.header), table.rows] for name, table in tables.items()},
        }

    def rewind(self, position: Mapping[str, Any]) -> None:
        """Put every file back as it was at `position`, and remove those first written after it."""
        self.close()
        self._folder.rewind(position["manifest"])
        for path in self._folder.claimed():
            if path.name in position["tables"]:
                width, rows = position["tables"][path.name]
                table = self._table_at(path)
                if (len(table.header), table.rows) != (width, rows):
                    table.reshape(table.header[:width], rows)

    def close(self) -> None:
        """Forget what is known of the files. The next write picks them up where they end."""
        self._tables.clear()
        self._paths.clear()

    def _table(self, tag: str) -> Table:
        # The file may have been deleted since the last row, by hand or by an overwrite.
        if tag not in self._paths or not self._paths[tag].exists():
            self._paths[tag] = self._folder.claim(f"{tag}.csv")
            self._tables.pop(self._paths[tag], None)
        return self._table_at(self._paths[tag])

    def _table_at(self, path: Path) -> Table:
        if path not in self._tables:
            self._tables[path] = Table(self._folder, path)
        return self._tables[path]


def _row(step: int, current_epoch: int, values: Mapping[str, Any]) -> dict[str, Sequence[str]]:
    return _columns([str(int(step))], current_epoch, {key: [cell(value)] for key, value in values.items()})


def _columns(
    steps: list[str], current_epoch: int, values: Mapping[str, list[str]]
) -> dict[str, Sequence[str]]:
    columns: dict[str, Sequence[str]] = {"step": steps, "current_epoch": [cell(current_epoch)] * len(steps)}
    for key, column in values.items():
        # A key named like a fixed column gets the name that pandas gives a repeated one.
        columns[cell(f"{key}.1" if key in FIXED_COLUMNS else str(key))] = column
    return columns
