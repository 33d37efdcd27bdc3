"""What all augmentations share: finding the images in a batch, and running as one compiled function."""

import dataclasses
import functools
from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.errors import ConfigError, DataError


class Parts(NamedTuple):
    """The arrays of a batch, by how augmentations treat them."""

    images: jax.Array
    maps: list[jax.Array]  # Target images and masks: they move with the images, and keep their colours.
    labels: list[jax.Array]  # Only mixup sees them.


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A callable `(batch, key) -> batch`. Each image gets its own draw.

    Subclasses are frozen dataclasses, so that equal settings share one compiled function.
    """

    is_random = True  # False where validation batches need the step too.

    def __call__(self, batch: Any, key: jax.Array) -> Any:
        return _run(self.steps, batch, key)

    def evaluate(self, batch: Any) -> Any:
        """The batch as validation and prediction need it: same size and scale, nothing random."""
        return _run(self.fixed_steps, batch, None) if self.fixed_steps else batch

    @property
    def steps(self) -> tuple["Augmentation", ...]:
        return (self,)

    @property
    def fixed_steps(self) -> tuple["Augmentation", ...]:
        return tuple(step for step in self.steps if not step.is_random)

    def apply(self, parts: Parts, key: Any) -> Parts:
        """Transform traced arrays. `key` is None in evaluation, which skips the purely random steps."""
        raise NotImplementedError

    def merged_with(self, following: "Augmentation") -> "Augmentation | None":
        """One step that does the work of this and the next in a single pass, if there is one."""
        return None

    def takes_label(self, leaf: Any) -> bool:
        """Whether `apply` needs this array, which is no image. The others never leave the host."""
        return False

    def _store(self, **values: Any) -> None:
        """Set fields of the frozen dataclass, to their checked and hashable form."""
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _check_range(self, name: str, low: float, high: float) -> None:
        value = getattr(self, name)
        if not isinstance(value, Real) or not low <= float(value) <= high:
            raise ConfigError(
                f"{type(self).__name__}'s {name} must be a number from {low} to {high}, but is {value!r}."
            )


@dataclasses.dataclass(frozen=True, init=False)
class Compose(Augmentation):
    """Augmentations in turn, compiled as one function."""

    chain: tuple[Augmentation, ...]

    def __init__(self, augmentations: Iterable[Augmentation]) -> None:
        chain: list[Augmentation] = []
        for item in augmentations:
            if not isinstance(item, Augmentation):
                raise ConfigError(
                    f"Compose takes instances from jflaxit.dataset.augment, but got {item!r}. "
                    "Put a function of your own beside it: augment=[Compose([...]), function]."
                )
            chain += item.steps
        self._store(chain=tuple(chain))

    @property
    def steps(self) -> tuple[Augmentation, ...]:
        return self.chain


def _run(steps: tuple[Augmentation, ...], batch: Any, key: jax.Array | None) -> Any:
    leaves, structure = jax.tree.flatten(batch)
    ranks = [getattr(leaf, "ndim", 0) for leaf in leaves]
    if 4 not in ranks:
        raise DataError(
            "Augmentations need images of shape (batch, height, width, channels), but the batch holds "
            f"{[np.shape(leaf) for leaf in leaves]}. Give grey images a channel axis: images[..., None]."
        )
    first = ranks.index(4)
    maps = [i for i, rank in enumerate(ranks) if rank >= 3 and i != first]
    labels = [i for i, rank in enumerate(ranks) if rank in (1, 2)]
    labels = [i for i in labels if any(step.takes_label(leaves[i]) for step in steps)]
    parts = _compiled(
        steps, Parts(leaves[first], [leaves[i] for i in maps], [leaves[i] for i in labels]), key
    )
    for i, leaf in zip([first, *maps, *labels], [parts.images, *parts.maps, *parts.labels], strict=True):
        leaves[i] = leaf
    return structure.unflatten(leaves)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(steps: tuple[Augmentation, ...], parts: Parts, key: jax.Array | None) -> Parts:
    passes: list[Augmentation] = []
    for step in steps:
        if passes and (merged := passes[-1].merged_with(step)):
            passes[-1] = merged
        else:
            passes.append(step)
    keys = [None] * len(passes) if key is None else jax.random.split(key, len(passes))
    for step, step_key in zip(passes, keys, strict=True):
        parts = step.apply(parts, step_key)
    return parts


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def cast_like(values: jax.Array, original: jax.Array) -> jax.Array:
    """Computed pixels in the type they came in: rounded, where a plain cast would darken uint8."""
    return (values if is_float(original) else jnp.rint(values)).astype(original.dtype)


def symmetric(key: jax.Array, *shape: int) -> jax.Array:
    return jax.random.uniform(key, shape, minval=-1, maxval=1)
