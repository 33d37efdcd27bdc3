"""Time single layers, forward and gradients together, in XLA's own form and in jflaxit's."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax import lax

from jflaxit import fastcpu

Case = tuple[Callable, list[tuple[int, ...]]]


def conv(
    shape: tuple[int, ...],
    after: int,
    size: int | tuple[int, ...],
    stride: int = 1,
    groups: int = 1,
    padding: str = "SAME",
) -> Case:
    rank = len(shape) - 2
    space = "DHW"[-rank:]
    layer = partial(
        lax.conv_general_dilated,
        window_strides=(stride,) * rank,
        padding=padding,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
    )
    return layer, [shape, (*map(int, np.broadcast_to(size, rank)), shape[-1] // groups, after)]


def transposed(shape: tuple[int, ...], after: int, size: int) -> Case:
    return partial(lax.conv_transpose, strides=(2, 2), padding="SAME"), [
        shape,
        (size, size, shape[-1], after),
    ]


def pool(kind: Callable, size: int, stride: int) -> Case:
    return lambda x: kind(x, (size, size), (stride, stride), "SAME"), [(32, 32, 32, 64)]


def recurrent(steps: int, batch: int, inputs: int, width: int) -> Case:
    def layer(x: jax.Array, w: jax.Array, u: jax.Array) -> jax.Array:
        return lax.scan(
            lambda h, row: (lax.tanh((row @ w + h @ u) / width),) * 2, np.zeros((batch, width), "f"), x
        )[1]

    return layer, [(steps, batch, inputs), (inputs, width), (width, width)]


CASES = {
    "3x3, 1 to 32 channels, 64 x 28x28": conv((64, 28, 28, 1), 32, 3),
    "3x3, 3 to 64, 32 x 32x32": conv((32, 32, 32, 3), 64, 3),
    "7x7 stride 2, 3 to 64, 8 x 96x96": conv((8, 96, 96, 3), 64, 7, 2),
    "5x5, 3 to 64, 64 x 32x32": conv((64, 32, 32, 3), 64, 5),
    "11x11 stride 4, 3 to 64, 2 x 224x224": conv((2, 224, 224, 3), 64, 11, 4),
    "3x3, 64 to 3, 8 x 64x64": conv((8, 64, 64, 64), 3, 3),
    "5x5, 6 to 16, 64 x 14x14": conv((64, 14, 14, 6), 16, 5),
    "3x3, 16 to 16, 64 x 32x32": conv((64, 32, 32, 16), 16, 3),
    "3x3, 64 to 64, 4 x 56x56": conv((4, 56, 56, 64), 64, 3),
    "3x3, 128 to 128, 32 x 14x14": conv((32, 14, 14, 128), 128, 3),
    "3x3, 256 to 256, 32 x 7x7": conv((32, 7, 7, 256), 256, 3),
    "3x3 stride 2, 64 to 128, 32 x 16x16": conv((32, 16, 16, 64), 128, 3, 2),
    "4x4 stride 2, 128 to 256, 64 x 8x8": conv((64, 8, 8, 128), 256, 4, 2),
    "2x2 stride 2, 32 to 64, 64 x 14x14": conv((64, 14, 14, 32), 64, 2, 2),
    "1x1, 64 to 256, 32 x 14x14": conv((32, 14, 14, 64), 256, 1),
    "1-D of 5, 64 to 128, 64 x 128": conv((64, 128, 64), 128, 5),
    "1-D of 15, 64 to 64, 16 x 512": conv((16, 512, 64), 64, 15),
    "9x9, 32 to 32, 8 x 32x32": conv((8, 32, 32, 32), 32, 9),
    "5x128 over a text's embeddings, 1 to 100, 8 x 64x128": conv(
        (8, 64, 128, 1), 100, (5, 128), padding="VALID"
    ),
    "3x3, 256 to 256, 64 x 2x2": conv((64, 2, 2, 256), 256, 3),
    "3-D of 3, 16 to 32, 8 x 8x16x16": conv((8, 8, 16, 16, 16), 32, 3),
    "recurrent, 256 to 256, 64 steps of 16": recurrent(64, 16, 256, 256),
    "transposed 4x4, 64 to 32, 8 x 16x16": transposed((8, 16, 16, 64), 32, 4),
    "transposed 3x3, 32 to 3, 16 x 32x32": transposed((16, 32, 32, 32), 3, 3),
    "3x3 in 8 groups, 64, 8 x 16x16": conv((8, 16, 16, 64), 64, 3, groups=8),
    "depthwise 3x3, 96, 16 x 14x14": conv((16, 14, 14, 96), 96, 3, groups=96),
    "depthwise 5x5 stride 2, 48, 16 x 28x28": conv((16, 28, 28, 48), 48, 5, 2, groups=48),
    "depthwise 13x13, 64, 8 x 16x16": conv((8, 16, 16, 64), 64, 13, groups=64),
    "max pool 2x2, 64, 32 x 32x32": pool(nnx.max_pool, 2, 2),
    "max pool 3x3 stride 2, the same": pool(nnx.max_pool, 3, 2),
    "average pool 2x2, the same": pool(nnx.avg_pool, 2, 2),
    "average pool 3x3 stride 2, the same": pool(nnx.avg_pool, 3, 2),
    "average pool 7x7 stride 1, the same": pool(nnx.avg_pool, 7, 1),
    "bilinear resize to double, 32, 8 x 64x64": (
        partial(jax.image.resize, shape=(8, 128, 128, 32), method="bilinear"),
        [(8, 64, 64, 32)],
    ),
    "causal attention, 4 heads of 32, 8 x 256": (
        partial(jax.nn.dot_product_attention, is_causal=True),
        [(8, 256, 4, 32)] * 3,
    ),
}


def milliseconds(function: Callable, arrays: list[jax.Array], clock: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < 2 or (len(times) < 8 and sum(times) < 0.1):
        start = clock()
        jax.block_until_ready(function(*arrays))
        times.append(clock() - start)
    return min(times) * 1e3


def race(layer: Callable, shapes: list[tuple[int, ...]], clock: Callable[[], float]) -> list[float]:
    def products(cotangent: jax.Array, *operands: jax.Array) -> tuple:
        result, pull_back = jax.vjp(layer, *operands)
        return result, *pull_back(cotangent)

    rng = np.random.default_rng(0)
    arrays = jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])
    arrays.insert(0, jax.device_put(rng.standard_normal(jax.eval_shape(layer, *arrays).shape, np.float32)))
    ours = partial(fastcpu.evaluate, jax.make_jaxpr(products)(*arrays))
    forms = jax.jit(products), jax.jit(ours, compiler_options=fastcpu.COMPILER_OPTIONS)
    return [milliseconds(form.lower(*arrays).compile(), arrays, clock) for form in forms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""], help="time only layers named with one of these")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; pin it to one core")
    options = parser.parse_args()
    fastcpu.keep_freed_memory()
    print(f"| Layer, jax {jax.__version__} | XLA, ms | jflaxit, ms | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        if any(word in name for word in options.words):
            xla, ours = race(*case, time.process_time if options.cpu_time else time.perf_counter)
            print(f"| {name} | {xla:.1f} | {ours:.1f} | {xla / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
