"""The products of a layer with as few input channels as a picture has."""

import jax

from jflaxit.fastcpu import patches
from jflaxit.fastcpu.layer import Layer
from jflaxit.fastcpu.turns import Arrays, Results, images_at_once, in_turns
from jflaxit.fastcpu.windows import taps, total, written_out

_ELEMENTS_AT_ONCE = 1 << 21
# XLA computes a result again for each of its uses, which is quicker than storing it up to this many terms.
_FEW_TERMS = 16


def forward(layer: Layer, x: jax.Array, w: jax.Array) -> jax.Array:
    """Multiply-adds, since a matrix product this short would only wait for memory."""
    weights = w.reshape(layer.taps, layer.before, layer.after)
    windows = enumerate(taps(x, layer.axes))
    y = total(tap[..., c : c + 1] * weights[index, c] for index, tap in windows for c in range(layer.before))
    return y if layer.taps * layer.before <= _FEW_TERMS else written_out(y)


def kernel_gradient(layer: Layer, x: jax.Array, y: jax.Array) -> jax.Array:
    def compute(few: Layer, arrays: Arrays) -> Results:
        return {"kernel_gradient": patches.kernel_gradient(few, **arrays)}

    aim = max(_ELEMENTS_AT_ONCE * layer.batch // (layer.positions * layer.taps * layer.before), 1)
    return in_turns(compute, layer, images_at_once(layer.batch, aim), {"x": x, "y": y})["kernel_gradient"]
