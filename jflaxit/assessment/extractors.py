"""What turns a batch of images into a row of features each."""

import os
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflaxit.distributed import on_host
from jflaxit.errors import ConfigError, DataError
from jflaxit.model import Model
from jflaxit.models import InceptionV3

_INCEPTION_SIDE = 299


class FeatureExtractor:
    """Any function of a batch, with the name that its scores carry.

    It gets float batches as they come. uint8 batches and image files are scaled to the score's `value_range`.

    Args:
        function: Returns features for each sample, which are flattened. A `Model` or an NNX module, or a
            method of one, runs in eval mode and is left unchanged.
        name: By default the function's or the module's.
        size: The side, or (height, width), that image files are resized to. By default they must be alike.
        channels: Image files are read as grey (1) or RGB (3).
    """

    #: Whether batches are converted from their `value_range` to [-1, 1].
    needs_unit_range = False

    def __init__(
        self,
        function: Callable[[Any], Any],
        name: str | None = None,
        size: int | tuple[int, int] | None = None,
        channels: int = 3,
    ) -> None:
        if not callable(function):
            raise ConfigError(f"extractor must be a function, a module or a Model, but is {function!r}.")
        self.function, self.size, self.channels = function, size, channels
        self._model: Model | None = None
        self._call = function
        owner = getattr(function, "__self__", function)
        if isinstance(owner, nnx.Module):
            self._model = Model(owner, verbose=False)
            self._call = self._model if owner is function else getattr(self._model, function.__name__)
        elif isinstance(function, Model):
            self._model = function
        elif isinstance(getattr(function, "model", None), Model):  # A method of a Model.
            self._model = function.model  # type: ignore[attr-defined]
        self.name = name or self._default_name()

    def _default_name(self) -> str:
        if self._model is None:
            return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")
        if self._call is self._model:
            return self._model.name
        return f"{self._model.name}_{self._call.part_name}"  # type: ignore[attr-defined]

    def __call__(self, batch: np.ndarray) -> Any:
        with self._model.evaluating() if self._model is not None else nullcontext():
            return self._call(batch)

    def checksum(self) -> int:
        """Of a network's weights in eval mode. 0 for any other function."""
        if self._model is None:
            return 0
        with self._model.evaluating():
            values = dict(zip(self._model.binding.cells, self._model.values(), strict=True))
            arrays = [on_host(values[name]) for name in self._model.saved_cells()]
        return hash(tuple(zlib.crc32(array.tobytes()) for array in arrays))

    def same_as(self, other: FeatureExtractor) -> bool:
        if self._model is None or other._model is None:
            return self.function == other.function
        return self._model.module is other._model.module and self._default_name() == other._default_name()


class InceptionExtractor(FeatureExtractor):
    """The usual features of FID: Inception-v3 on images resized to 299 by 299, grey ones as RGB.

    Args:
        dim: The stage whose features are used: 2048, 768, 192 or 64.
        weights: A local copy of the weights; see `InceptionV3.pretrained`.
    """

    needs_unit_range = True

    def __init__(self, dim: int = 2048, weights: str | os.PathLike[str] | None = None) -> None:
        InceptionV3.check_dim(dim)
        name = "inception_v3" if dim == 2048 else f"inception_v3_{dim}"
        super().__init__(self._features, name, size=_INCEPTION_SIDE)
        self._dim, self._weights = dim, None if weights is None else os.fspath(weights)
        self._compiled_size = 0

    def same_as(self, other: FeatureExtractor) -> bool:
        return isinstance(other, InceptionExtractor) and self.name == other.name

    @cached_property
    def _network(self) -> Callable[[jax.Array], jax.Array]:
        return _compiled_inception(self._dim, self._weights)

    def _features(self, images: np.ndarray) -> np.ndarray:
        if images.ndim != 4 or images.shape[-1] not in (1, 3):
            raise DataError(
                f"Inception takes batches of shape (N, H, W, 1) or (N, H, W, 3), but got {images.shape}. "
                "Move the channels last, or add that axis with images[..., None]."
            )
        # A short last batch is padded, since compiling for its size would take seconds.
        count = len(images)
        self._compiled_size = max(self._compiled_size, count)
        padded = np.pad(images, [(0, self._compiled_size - count), (0, 0), (0, 0), (0, 0)])
        return np.asarray(self._network(_resized(padded)))[:count]


@jax.jit
def _resized(images: jax.Array) -> jax.Array:
    shape = (len(images), _INCEPTION_SIDE, _INCEPTION_SIDE)
    return jnp.broadcast_to(jax.image.resize(images, (*shape, images.shape[-1]), "bilinear"), (*shape, 3))


@lru_cache(maxsize=2)  # A trainer scores again and again: load and compile once.
def _compiled_inception(dim: int, weights: str | None) -> Callable[[jax.Array], jax.Array]:
    graphdef, state = nnx.split(InceptionV3.pretrained(weights))

    @jax.jit
    def features(state: nnx.State, images: jax.Array) -> jax.Array:
        # Accelerators multiply in reduced precision by default, which would make scores depend on the device.
        with jax.default_matmul_precision("highest"):
            return nnx.merge(graphdef, state).features(images, dim)

    return lambda images: features(state, images)
