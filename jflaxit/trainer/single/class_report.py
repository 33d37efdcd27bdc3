"""A classifier's metrics on some data, with each class's precision and recall."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MOST_LINES = 20
_NUMBERS = "{precision:11.3f}{recall:8.3f}{f1:7.3f}{support:9}"


class ClassCounts:
    """Counts per class, not a confusion matrix, whose size would be the square of their number."""

    def __init__(self, num_class: int) -> None:
        self.hits, self.predicted, self.support = np.zeros((3, num_class), np.int64)

    def observe(self, batch: Any, details: dict[str, np.ndarray]) -> None:
        predicted, labels = details["scores"].astype(np.float32).argmax(-1), details["labels"]
        np.add.at(self.hits, labels[predicted == labels], 1)
        np.add.at(self.predicted, predicted, 1)
        np.add.at(self.support, labels, 1)


class ClassReport(dict[str, float]):
    """The means of `compute_valid`, as a dict. Printed, it is a table.

    Attributes:
        classes: By class name, its `precision`, `recall`, `f1` and `support`. A ratio of 0 to 0 is 0.
        macro: The three ratios' means over the classes that occur or are predicted.
    """

    def __init__(self, metrics: Mapping[str, float], counts: ClassCounts, names: Sequence[str]) -> None:
        super().__init__(metrics)
        ratios = {
            "precision": counts.hits / np.maximum(counts.predicted, 1),
            "recall": counts.hits / np.maximum(counts.support, 1),
            "f1": 2 * counts.hits / np.maximum(counts.predicted + counts.support, 1),
        }
        seen = counts.predicted + counts.support > 0
        self.macro = {key: float(values[seen].mean()) for key, values in ratios.items() if seen.any()}
        columns = {key: values.tolist() for key, values in (ratios | {"support": counts.support}).items()}
        self.classes: dict[str, dict[str, float]] = {
            name: {key: values[index] for key, values in columns.items()}
            for index, name in enumerate(names if seen.any() else ())
        }

    def __str__(self) -> str:
        lines = [", ".join(f"{key} {value:.4g}" for key, value in self.items())]
        if not self.classes:
            return lines[0]
        shown, title = list(self.classes.items()), "class"
        if len(shown) > _MOST_LINES:
            present = [entry for entry in shown if entry[1]["support"]]
            shown = sorted(present, key=lambda entry: entry[1]["f1"])[: _MOST_LINES // 2]
            title = f"the worst {len(shown)} of {len(self.classes)} classes"
        total = sum(row["support"] for row in self.classes.values())
        shown.append(("macro mean", self.macro | {"support": total}))
        width = max(len(title), *(len(name) for name, _ in shown))
        lines.append(f"{title:<{width}}  precision  recall     f1  support")
        for name, row in shown:
            lines.append(name.ljust(width) + _NUMBERS.format(**row))
        return "\n".join(lines)
