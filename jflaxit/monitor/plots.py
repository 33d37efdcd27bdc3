"""Charts drawn with Pillow: a confusion matrix, a sheet of mistakes and a line plot."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jflaxit.errors import ConfigError
from jflaxit.monitor.drawing import BLUE, FAINT, INK, RED, WHITE, canvas, lettering, stamp

_MARGIN = 12
_NAME_WIDTH = 170
_MAX_MATRIX_SIDE = 1024
_MAX_CLASSES_WITH_COUNTS = 20


def commonest_confusions(counts: np.ndarray, names: Sequence[str], limit: int = 10) -> list[str]:
    """The largest cells off the diagonal, in words."""
    true, predicted = np.nonzero(counts)
    true, predicted = true[true != predicted], predicted[true != predicted]
    order = np.argsort(-counts[true, predicted], kind="stable")[:limit]
    pairs = zip(true[order], predicted[order], strict=True)
    return [f"{counts[i, j]:.0f} of {counts[i].sum():.0f}: {names[i]} -> {names[j]}" for i, j in pairs]


def confusion_picture(counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """True classes down and predicted across, each row shaded by its own shares.

    Cells show their counts while there is room. Beyond that the commonest confusions are listed below.
    """
    classes = len(counts)
    with_counts = classes <= _MAX_CLASSES_WITH_COUNTS
    cell = max(44, 240 // classes) if with_counts else max(1, min(24, _MAX_MATRIX_SIDE // classes))
    shares = counts.astype(np.float32) / np.maximum(counts.sum(1, keepdims=True), 1, dtype=np.float32)
    shade = (np.sqrt(shares) * 255).astype(np.uint8)  # The root keeps rare confusions visible.
    if classes > _MAX_MATRIX_SIDE:
        starts = np.arange(_MAX_MATRIX_SIDE) * classes // _MAX_MATRIX_SIDE
        shade = np.maximum.reduceat(np.maximum.reduceat(shade, starts, 0), starts, 1)
    side = len(shade) * cell
    pitch = side / classes

    size = 14 if with_counts else 11
    labelled = range(0, classes, math.ceil(size / pitch))
    labels = {i: names[i] if names[i].isascii() else f"{i} {names[i]}" for i in labelled}
    origin = 2 * _MARGIN + 20 + max(lettering(label, size, _NAME_WIDTH).width for label in labels.values())
    notes = [] if with_counts else ["Commonest confusions", *commonest_confusions(counts, names)]
    picture = canvas(origin + side + _MARGIN, origin + side + 2 * _MARGIN + 20 * len(notes))
    matrix = Image.fromarray(shade).resize((side, side), Image.Resampling.NEAREST)
    picture.paste((246, 248, 251), (origin, origin, origin + side, origin + side))
    picture.paste(BLUE, (origin, origin), matrix)

    stamp(picture, lettering("predicted"), origin + side / 2, _MARGIN, "mt", FAINT)
    stamp(picture, lettering("true", upright=True), _MARGIN, origin + side / 2, "lm", FAINT)
    for i, label in labels.items():
        middle = origin + (i + 0.5) * pitch
        stamp(picture, lettering(label, size, _NAME_WIDTH), origin - 4, middle, "rm")
        stamp(picture, lettering(label, size, _NAME_WIDTH, upright=True), middle, origin - 4, "mb")
    for i, j in np.argwhere(counts) if with_counts else ():
        text = f"{counts[i, j]:.0f}" if counts[i, j] < 100_000 else f"{counts[i, j] / 1000:.0f}k"
        x, y = origin + (j + 0.5) * cell, origin + (i + 0.5) * cell
        stamp(picture, lettering(text, 13), x, y, "mm", WHITE if shade[i, j] > 150 else INK)
    for line, note in enumerate(notes):
        y = origin + side + _MARGIN + 20 * line
        stamp(picture, lettering(note, 14, side), origin, y, "lt", INK if line else FAINT)
    return picture


def mistakes_picture(
    pixels: np.ndarray, true: Sequence[str], predicted: Sequence[str], confidences: Sequence[float]
) -> Image.Image:
    """Each image above its true class and, in red, the model's answer."""
    side, pitch_x, pitch_y = 128, 128 + _MARGIN, 128 + 50
    columns = math.isqrt(len(pixels) - 1) + 1
    picture = canvas(_MARGIN + columns * pitch_x, _MARGIN + math.ceil(len(pixels) / columns) * pitch_y)
    scale = side / max(pixels.shape[1:3])
    size = (max(1, round(pixels.shape[2] * scale)), max(1, round(pixels.shape[1] * scale)))
    resampling = Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.BILINEAR
    for index, image in enumerate(pixels):
        x, y = _MARGIN + index % columns * pitch_x, _MARGIN + index // columns * pitch_y
        thumbnail = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image).resize(size, resampling)
        picture.paste(thumbnail, (x, y + side - size[1]))
        confidence = lettering(f"{confidences[index]:.0%}", 13)
        stamp(picture, lettering(f"is {true[index]}", 13, side), x, y + side + 3, "lt")
        answer = lettering(predicted[index], 13, side - confidence.width - 4)
        stamp(picture, answer, x, y + side + 20, "lt", RED)
        stamp(picture, confidence, x + side, y + side + 20, "rt", RED)
    return picture


def line_plot(
    x: Any,
    y: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    x_label: str = "",
    y_label: str = "",
    log_x: bool = False,
    mark: float | None = None,
) -> Image.Image:
    """Draw `y` against `x`, leaving out points that are not finite.

    Args:
        path: Where to save the picture as a PNG file, if anywhere.
        log_x: Whether the x axis is logarithmic.
        mark: An x value to point out on the curve.
    """
    xs, ys = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if xs.ndim != 1 or xs.shape != ys.shape:
        raise ConfigError(f"x and y must be 1-D and equally long, but have shapes {xs.shape} and {ys.shape}.")
    if log_x and (xs <= 0).any():
        raise ConfigError(f"A logarithmic axis needs positive values, but x goes down to {xs.min():g}.")
    drawable = np.isfinite(xs) & np.isfinite(ys)
    if not drawable.any():
        raise ConfigError("There is no finite point to plot.")
    xs, ys = np.log10(xs[drawable]) if log_x else xs[drawable], ys[drawable]

    # Drawn at twice the size and reduced, because Pillow's lines are not smoothed.
    width, height, left, top, right, bottom = 1440, 900, 180, 50, 1390, 790
    picture = canvas(width, height)
    draw = ImageDraw.Draw(picture)
    x_span, y_span = _span(xs), _span(ys)
    for tick in _ticks(*x_span, decades=log_x):
        at = float(np.interp(tick, x_span, (left, right)))
        draw.line([(at, top), (at, bottom)], (228, 231, 235), 2)
        stamp(picture, lettering(f"{10**tick:.3g}" if log_x else f"{tick:g}", 26), at, bottom + 10, "mt")
    for tick in _ticks(*y_span, decades=False):
        at = float(np.interp(tick, y_span, (bottom, top)))
        draw.line([(left, at), (right, at)], (228, 231, 235), 2)
        stamp(picture, lettering(f"{tick:g}", 26), left - 10, at, "rm")
    draw.rectangle((left, top, right, bottom), outline=FAINT, width=2)
    stamp(picture, lettering(x_label, 28), (left + right) / 2, height - 16, "mb", FAINT)
    stamp(picture, lettering(y_label, 28, upright=True), 16, (top + bottom) / 2, "lm", FAINT)
    across, down = np.interp(xs, x_span, (left, right)), np.interp(ys, y_span, (bottom, top))
    draw.line(np.stack([across, down], 1).ravel().tolist(), BLUE, 4, joint="curve")
    if mark is not None:
        nearest = np.abs(xs - (math.log10(mark) if log_x else mark)).argmin()
        at, level = across[nearest], down[nearest]
        draw.line([(at, top), (at, bottom)], RED, 2)
        draw.ellipse((at - 11, level - 11, at + 11, level + 11), RED)
        stamp(picture, lettering(f"{mark:.3g}", 28), at, top - 2, "mb", RED)
    picture = picture.resize((width // 2, height // 2), Image.Resampling.BOX)
    if path is not None:
        picture.save(path, "PNG")
    return picture


def _span(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    padding = max((high - low) * 0.03, abs(high) * 1e-5) or 1.0
    return low - padding, high + padding


def _ticks(low: float, high: float, decades: bool) -> np.ndarray:
    """Up to nine round values between `low` and `high`; whole ones if `decades` and the span has some."""
    magnitude = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor * 9 > high - low)
    if decades and high - low >= 2:
        step = max(step, 1)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * float(step)
