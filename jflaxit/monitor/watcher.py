"""A run's TensorBoard entry and its picture files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from jflaxit.errors import ConfigError
from jflaxit.logdir import RunFolder
from jflaxit.monitor import plots, projector, summaries
from jflaxit.monitor.events import EventLog
from jflaxit.monitor.gate import Gate, gated
from jflaxit.monitor.images import ValueRange, grid, png, to_pixels
from jflaxit.monitor.values import series, single_number

# A sweep's parent process does not import JAX. In quotes, the name does not stop `inspect.signature`.
# ruff: noqa: UP037
if TYPE_CHECKING:
    from jflaxit.model import Model

_FRAMES = "gif_frames"
_MAX_MISTAKES = 64
# Pillow holds every frame of a GIF in memory, so a long run's are thinned and large ones reduced.
_MAX_GIF_FRAMES = 120
_MAX_GIF_SIDE = 1024


class Watcher:
    """Logs curves, pictures, histograms and text for TensorBoard, all as one run.

    Nothing is created before the first write. Each write is in its file when the call returns, and one
    that fails raises `OSError`. Images are channels-last.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(logdir, owner="watcher")
        self.logdir = self._folder.root
        self._events = EventLog(self._folder)
        self.gate = Gate()

    @gated
    def scalars(self, var_dict: Mapping[str, Any], global_step: int, tag: str = "Train") -> None:
        """Add a point to the curve `TAG/key` for each key. Curves of one key share a chart."""
        self.scalar_series(tag, [global_step], _single_numbers(tag, var_dict))

    @gated
    def scalar_series(self, tag: str, steps: Any, columns: Mapping[str, Any]) -> None:
        """`scalars` for many steps at once; `columns` holds a 1-D array per key."""
        steps, arrays = series(tag, steps, columns)
        if len(steps) and arrays:
            self._events.add_scalars(tag, steps, arrays, chart=True)

    @gated
    def image(
        self,
        images: Any,
        global_step: int,
        tag: str = "Train/input",
        grid_size: tuple[int, int] = (4, 4),
        save_file: bool = True,
        value_range: ValueRange | None = None,
        shuffle: bool = False,
    ) -> None:
        """Show the first images of a batch in a grid of (rows, columns).

        Args:
            save_file: Whether to save it as `plots/TAG/STEP.png` too.
            value_range: The values of black and white. By default 0 to 255 for uint8, else the narrowest
                of [0, 1], [-1, 1] and the images' own range.
            shuffle: Show a random choice instead, which follows from the step.
        """
        if shuffle:
            images = np.random.default_rng(int(global_step)).permutation(np.asarray(images))
        self.picture(grid(images, grid_size, value_range), global_step, tag, save_file)

    @gated
    def picture(self, picture: Image.Image, global_step: int, tag: str, save_file: bool = True) -> None:
        """Show a finished Pillow image, such as a `line_plot`."""
        encoded = png(picture)
        if save_file:
            self._folder.write(encoded, "plots", *tag.split("/"), f"{int(global_step):08d}.png")
        self._events.add(global_step, [summaries.image(tag, encoded, *picture.size)])

    @gated
    def set_training_progress_images(
        self, images: Any, grid_size: tuple[int, int] = (4, 4), value_range: ValueRange | None = None
    ) -> None:
        """Add a frame for `save_in_gif`. Frames wait on disk, so they survive a resume."""
        frame = grid(images, grid_size, value_range)
        frame.thumbnail((_MAX_GIF_SIDE, _MAX_GIF_SIDE))
        last = next(self._folder.claimed(f"{_FRAMES}/"), None)
        self._folder.write(png(frame), _FRAMES, f"{int(last.stem) + 1 if last else 0:06d}.png")

    @gated
    def save_in_gif(self) -> Path | None:
        """Write the frames so far as `plots/training.gif` and return its path; None if there are none."""
        paths = sorted(self._folder.claimed(f"{_FRAMES}/"))
        if not paths:
            return None

        def read(path: Path, size: tuple[int, int] | None = None) -> Image.Image:
            with Image.open(path) as frame:
                return frame.resize(size or frame.size)

        chosen = np.linspace(0, len(paths) - 1, min(len(paths), _MAX_GIF_FRAMES)).round().astype(int)
        first = read(paths[0])
        rest = (read(paths[index], first.size) for index in chosen[1:])
        milliseconds = [max(100, min(500, 10_000 // len(chosen)))] * (len(chosen) - 1) + [2000]
        path = self._folder.claim("plots", "training.gif")
        with self._folder.replacing(path) as file:
            first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
        return path

    @gated
    def embedding(
        self,
        data: Any,
        label_img: Any = None,
        label: Any = None,
        global_step: int | None = None,
        tag: str = "embedding",
    ) -> None:
        """Show the rows of `data` in the projector, each with its image and label if given."""
        projector.add_embedding(self._folder, data, label_img, label, int(global_step or 0), tag)
        self._events.add(global_step or 0, [])  # TensorBoard finds a run by its event file.

    @gated
    def model_params(self, model: "Model", global_step: int, name: str = "net") -> None:
        """Add a histogram `NAME/weight` for each parameter array."""
        weights = model.named_weights().items()
        histograms = (summaries.histogram(f"{name}/{key}", array) for key, array in weights)
        self._events.add(global_step, (histogram for histogram in histograms if histogram is not None))

    @gated
    def graph(self, model: "Model", name: str = "net") -> None:
        """Show the model's layers, shapes and parameter counts as the text `Structure/NAME`."""
        self.text(f"Structure/{name}", model.structure(), 0)

    @gated
    def text(self, tag: str, text: str, global_step: int = 0) -> None:
        """Show text exactly as written: Markdown and HTML in it are not interpreted."""
        self._events.add(global_step, [summaries.text(tag, str(text))])

    @gated
    def hparams(self, config: Mapping[str, Any], metrics: Mapping[str, Any] | None = None) -> None:
        """Give this run a row on the HParams page. Nested settings become `outer/inner`.

        A metric that names a curve, such as "Valid/ACC", shows that curve's last value. Any other is logged
        as `hparams/key`. TensorBoard keeps a run's first `config` and its first set of metric names.
        """
        metrics, curves = metrics or {}, self._events.curves()
        results = _single_numbers("hparams", {key: metrics[key] for key in metrics if key not in curves})
        tags = [key if key in curves else f"hparams/{key}" for key in metrics]
        self._events.add(0, summaries.hparams(config, tags))
        if results:
            self._events.add_scalars("hparams", np.array([self._events.last_step]), results, chart=False)

    @gated
    def confusion_matrix(
        self, counts: Any, class_names: Sequence[Any] | None, global_step: int, tag: str = "Valid/confusion"
    ) -> None:
        """Draw `counts[true, predicted]`. Without names the classes are numbered."""
        counts = np.asarray(counts)
        names = list(map(str, range(len(counts)) if class_names is None else class_names))
        if not names or counts.shape != (len(names), len(names)):
            raise ConfigError(
                f"counts has shape {counts.shape} for {len(names)} class names. "
                "Give a square matrix with a row for each class."
            )
        self.picture(plots.confusion_picture(counts, names), global_step, tag)
        if not "".join(names).isascii():  # The picture's font cannot spell them.
            self.text(f"{tag}_names", "\n".join(f"{i} {name}" for i, name in enumerate(names)), global_step)

    @gated
    def mistakes(
        self,
        images: Any,
        true_names: Sequence[Any],
        predicted_names: Sequence[Any],
        confidences: Any,
        global_step: int,
        tag: str = "Valid/mistakes",
        value_range: ValueRange | None = None,
    ) -> None:
        """Draw the first 64 images with their true class, the model's answer and its confidence (0 to 1)."""
        lengths = [len(values) for values in (images, true_names, predicted_names, confidences)]
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"images, true_names, predicted_names and confidences must be equally long, not {lengths}."
            )
        if not len(images):
            return
        pixels = to_pixels(np.asarray(images)[:_MAX_MISTAKES], value_range)
        true, predicted = (list(map(str, names[: len(pixels)])) for names in (true_names, predicted_names))
        sheet = plots.mistakes_picture(pixels, true, predicted, np.asarray(confidences, float).tolist())
        self.picture(sheet, global_step, tag)
        if not "".join(true + predicted).isascii():
            captions = (f"{name} -> {answer}" for name, answer in zip(true, predicted, strict=True))
            self.text(f"{tag}_names", "\n".join(captions), global_step)

    def position(self) -> dict[str, Any]:
        """Where the logs end now, in JSON's types, for `rewind`."""
        return {"manifest": self._folder.position(), **self._events.position()}

    def rewind(self, position: Mapping[str, Any]) -> None:
        """Take back all that was logged after `position`: events, pictures, frames and embeddings."""
        self._folder.rewind(position["manifest"])
        self._events.rewind(position)
        projector.update_config(self._folder)

    def close(self) -> None:
        """End a stretch of logging. A later write goes on in the same file."""
        self._events.close()


def _single_numbers(tag: str, values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {key: single_number(f"{tag}/{key}", value) for key, value in values.items()}
