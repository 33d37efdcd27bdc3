"""Sliding windows as slices and shifts, which XLA fuses and vectorizes."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

#: The float32 values in an AVX-512 register.
VECTOR = 16
#: As many multiply-adds are written out in one loop.
TERMS = 32
#: Each tap of a convolution is an operation to compile.
MAX_TAPS = 49
_FEW_TERMS, _CHAINS = 16, 4


class Axis(NamedTuple):
    """Along one axis, tap `t` of output `i` reads input `i * stride + t * dilation - low`."""

    inputs: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    low: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def high(self) -> int:
        """The padding after the input. Negative where no window reaches its end."""
        return (self.outputs - 1) * self.stride + self.span - self.inputs - self.low

    @property
    def shifts(self) -> int:
        """How many windows overlap at one input."""
        return -(-self.span // self.stride)

    @property
    def idle_taps(self) -> tuple[int, int]:
        """How many taps at the start and at the end read nothing but padding."""
        first = max(-(((self.outputs - 1) * self.stride - self.low) // self.dilation), 0)
        last = min((self.inputs - 1 + self.low) // self.dilation, self.taps - 1)
        return (first, self.taps - 1 - last) if first <= last else (0, 0)

    def without_idle_taps(self) -> Axis:
        start, end = self.idle_taps
        return self._replace(taps=self.taps - start - end, low=self.low - start * self.dilation)

    def folded(self) -> Axis:
        """The same windows in units of whole strides, with the padding counted as input."""
        return Axis(self.outputs + self.shifts - 1, self.outputs, self.shifts)

    def set_apart(self) -> Axis:
        """A window that is alone on its axis gets a stride at which none would overlap it."""
        return self._replace(stride=self.taps) if self.outputs == 1 else self

    def mirrored(self) -> Axis:
        """At stride 1, the same pairs of positions with input and output exchanged and the taps reversed."""
        return self._replace(inputs=self.outputs, outputs=self.inputs, low=self.span - 1 - self.low)


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Each addition waits for the one before, so a long sum runs as several chains."""
    terms = list(terms)
    if len(terms) > _FEW_TERMS:
        terms = [functools.reduce(operator.add, terms[first::_CHAINS]) for first in range(_CHAINS)]
    return functools.reduce(operator.add, terms)


def written_out(x: jax.Array) -> jax.Array:
    """`x`, computed once and stored, where XLA would compute each element again for each of its uses."""
    return lax.optimization_barrier(x)


def stored_if_long(x: jax.Array, terms: int) -> jax.Array:
    """A short sum is quicker computed again for each of its uses."""
    return written_out(x) if terms > _FEW_TERMS else x


def pad(x: jax.Array, widths: Iterable[tuple[int, int]], fill: float = 0) -> jax.Array:
    """Negative widths crop."""
    widths = list(widths)
    # Growing comes first, since a crop may be longer than the array.
    if max(map(max, widths)) > 0:
        x = lax.pad(x, np.array(fill, x.dtype), [(max(low, 0), max(high, 0), 0) for low, high in widths])
    ends = [size + min(high, 0) for size, (_, high) in zip(x.shape, widths, strict=True)]
    return lax.slice(x, [max(-low, 0) for low, _ in widths], ends)


def taps(x: jax.Array, axes: Sequence[Axis], fill: float = 0) -> list[jax.Array]:
    """For each tap, in row-major order, what it reads for every output."""
    x = pad(x, [(axis.low, axis.high) for axis in axes], fill)
    if any(axis.shifts > 1 or axis.low or axis.high > 0 for axis in axes):
        # Otherwise XLA computes the padding, and whatever made `x`, again for each tap.
        x = lax.optimization_barrier(x)
    starts = itertools.product(*(range(0, axis.span, axis.dilation) for axis in axes))
    lengths = np.array([(axis.outputs - 1) * axis.stride + 1 for axis in axes])
    return [lax.slice(x, start, list(lengths + start), [axis.stride for axis in axes]) for start in starts]


def taps_along(x: jax.Array, index: int, axis: Axis) -> list[jax.Array]:
    """The `taps` of a window that slides along one axis only."""
    return taps(x, [axis if each == index else Axis(size, size) for each, size in enumerate(x.shape)])


def with_phases(x: jax.Array) -> jax.Array:
    """Follow each axis with one of length 1, for the position within a stride."""
    return x.reshape([length for size in x.shape for length in (size, 1)])


def spread(term: Callable[[tuple[int, ...]], jax.Array], axes: Sequence[Axis]) -> jax.Array:
    """Add up what every window sends back to its inputs: the transpose of `taps`, without dilation.

    `term(shift)` has two axes for each of `axes`. At `[i, r]` it holds what output `i` sends to its tap
    `shift * stride + r`. Laid out so, the sum needs neither a scatter nor zeros between the values.
    """
    shape = [length for axis in axes for length in (axis.outputs, axis.stride)]

    def shifted(shift: tuple[int, ...]) -> jax.Array:
        widths = [((by, axis.shifts - 1 - by), (0, 0)) for by, axis in zip(shift, axes, strict=True)]
        return pad(jax.numpy.broadcast_to(term(shift), shape), itertools.chain(*widths))

    return join_phases(total(map(shifted, np.ndindex(*(axis.shifts for axis in axes)))), axes)


def collect(term: Callable[..., jax.Array], axes: Sequence[Axis], *arrays: jax.Array, few: int) -> jax.Array:
    """`spread` of `term(shift, *arrays)`, which gets these arrays of the outputs' shape `with_phases`."""
    shifts = [*np.ndindex(*(axis.shifts for axis in axes))]
    if len(shifts) <= few:
        arrays = tuple(written_out(each) if len(shifts) > 1 else each for each in arrays)
        return spread(lambda shift: term(shift, *map(with_phases, arrays)), axes)
    # XLA would store each of more than a `few` terms, so each input looks at the outputs that it reaches.
    back = [axis.folded().mirrored() for axis in axes]
    windows = zip(shifts, *(taps(each, back)[::-1] for each in arrays), strict=True)
    x = total(term(shift, *map(with_phases, seen)) for shift, *seen in windows)
    return join_phases(written_out(x), axes)


def join_phases(x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """From pairs of axes, strides and positions within them, to the input's shape."""
    lengths = [axis.folded().inputs * axis.stride for axis in axes]
    widths = [(-axis.low, axis.inputs + axis.low - size) for axis, size in zip(axes, lengths, strict=True)]
    return pad(x.reshape(lengths), widths)
