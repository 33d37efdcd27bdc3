"""`AutoEncoderTrainer`: a network that reconstructs its input."""

from typing import Any

from jflaxit.trainer.base import first_of
from jflaxit.trainer.previews import preview_batch, show_generated
from jflaxit.trainer.single.sup_single import SupSingleModelTrainer


class AutoEncoderTrainer(SupSingleModelTrainer):
    """`self.ground_truth` is the input itself. Override `get_data_from_batch` to denoise or inpaint."""

    def get_data_from_batch(self, batch: Any, device: Any) -> tuple[Any, ...]:
        inputs = first_of(batch)
        return inputs, inputs

    def _watch_epoch(self) -> None:
        super()._watch_epoch()
        self._engine.step(self._forward, preview_batch(self.datasets))
        show_generated(self, "output", self.output, self.ground_truth, self.input)

    def _watch_end(self) -> None:
        self.watcher.save_in_gif()
