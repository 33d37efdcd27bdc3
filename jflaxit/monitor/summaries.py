"""tensorboardX's messages for each kind of thing that a run logs."""

import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

_HISTOGRAM_BINS = 64
# Values per pass over a weight array: small enough for the temporaries to stay in cache.
_HISTOGRAM_CHUNK = 1 << 14


@cache
def tensorboardx() -> ModuleType:
    """tensorboardX, without the seconds that it spends importing PyTorch for one type annotation."""
    hide_torch = "torch" not in sys.modules
    if hide_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to make an import fail.
    try:
        import tensorboardX
    finally:
        if hide_torch:
            del sys.modules["torch"]
    return tensorboardX


def _summary(**value: Any) -> Any:
    return tensorboardx().summary.Summary(value=[value])


def image(tag: str, png: bytes, width: int, height: int) -> Any:
    return _summary(tag=tag, image={"width": width, "height": height, "encoded_image_string": png})


def text(tag: str, content: str) -> Any:
    """TensorBoard reads text as Markdown; as an indented block it is shown exactly as written."""
    block = "\n".join(f"    {line}" for line in re.split(r"\r\n?|\n", content))
    summary = tensorboardx().summary.text(tag, block.encode(errors="backslashreplace").decode())
    summary.value[0].tag = tag
    return summary


def histogram(tag: str, weights: Any) -> Any | None:
    """The histogram of the finite values, if there are any."""
    values = np.asarray(weights).reshape(-1)
    if np.iscomplexobj(values):
        values = np.abs(values)
    if values.dtype not in (np.float32, np.float64):
        values = values.astype(np.float32)
    finite = np.isfinite(values)
    if not finite.all():
        values = values[finite]
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    bins = _HISTOGRAM_BINS if high > low else 1
    counts, total, squares = np.zeros(bins + 1, np.int64), 0.0, 0.0
    for start in range(0, values.size, _HISTOGRAM_CHUNK):
        chunk = values[start : start + _HISTOGRAM_CHUNK].astype(np.float64)
        total += chunk.sum()
        squares += np.einsum("i,i", chunk, chunk)
        counts += np.bincount(
            ((chunk - low) * (bins / (high - low or 1))).astype(np.intp), minlength=bins + 1
        )
    counts[-2] += counts[-1]  # The maximum belongs to the last bin.
    limits = np.linspace(low, high, bins + 1)[1:]
    return tensorboardx().summary.histogram_raw(
        tag, low, high, values.size, total, squares, limits.tolist(), counts[:-1].tolist()
    )


def layout(series: Iterable[tuple[str, str]]) -> Any:
    """The Custom Scalars page: one chart per key, with its curve from every tag that logs it."""
    curves: dict[str, list[str]] = {}
    for tag, key in series:
        curves.setdefault(key, []).append(f"{tag}/{key}")
    categories: dict[str, dict[str, Any]] = {"Training and validation": {}, "Other": {}}
    for key, names in curves.items():
        category, title = ("Training and validation", key) if len(names) > 1 else ("Other", names[0])
        categories[category][title] = ["Multiline", [re.escape(name) + "$" for name in names]]
    return tensorboardx().summary.custom_scalars({title: c for title, c in categories.items() if c})


def hparams(config: Mapping[str, Any], metric_tags: list[str]) -> list[Any]:
    """This run's row on the HParams page and, once there are metrics, the page's columns.

    TensorBoard keeps the first list of columns that it reads, so an early one would hide the metrics.
    """
    columns, row, _ = tensorboardx().summary.hparams(dict(_flatten(config)), dict.fromkeys(metric_tags))
    return [columns, row] if metric_tags else [row]


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, bool | float | str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
            continue
        if getattr(value, "shape", None) == ():
            value = value.item()
        # The page is JSON, which has no NaN or infinity.
        is_number = isinstance(value, int | float) and abs(value) < 1e300
        yield f"{prefix}{key}", value if is_number else str(value)
