"""The layers that networks are described in, and what they cost. Shapes are channels-last, without batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Conv:
    """It has as many spatial axes as `kernel`. If `padded`, only the stride changes their sizes."""

    inputs: int
    outputs: int
    kernel: Shape
    stride: int = 1
    padded: bool = True
    bias: bool = True
    depthwise: bool = False
    transposed: bool = False

    @property
    def groups(self) -> int:
        return self.inputs if self.depthwise else 1

    @property
    def kernel_weights(self) -> int:
        return prod(self.kernel) * self.inputs * self.outputs // self.groups

    def output_size(self, size: int, kernel: int) -> int:
        if self.transposed:
            return size * self.stride if self.padded else (size - 1) * self.stride + kernel
        return (size - (1 if self.padded else kernel)) // self.stride + 1


@dataclass(frozen=True)
class Embed:
    tokens: int
    outputs: int


@dataclass(frozen=True)
class BatchNorm:
    features: int


@dataclass(frozen=True)
class Relu:
    leak: float = 0.0


@dataclass(frozen=True)
class MaxPool:
    """2x2, with stride 2."""


@dataclass(frozen=True)
class MeanOverImage: ...


@dataclass(frozen=True)
class MaxOverSequence: ...


@dataclass(frozen=True)
class Flatten: ...


@dataclass(frozen=True)
class Residual:
    body: Network
    shortcut: Network = ()


Layer = (
    Dense | Conv | Embed | BatchNorm | Relu | MaxPool | MeanOverImage | MaxOverSequence | Flatten | Residual
)
Network = tuple[Layer, ...]


def count_parameters(network: Network) -> int:
    """The trained ones: BatchNorm's running statistics are not among them."""
    total = 0
    for layer in network:
        match layer:
            case Dense():
                total += (layer.inputs + 1) * layer.outputs
            case Conv():
                total += layer.kernel_weights + layer.bias * layer.outputs
            case Embed():
                total += layer.tokens * layer.outputs
            case BatchNorm():
                total += 2 * layer.features
            case Residual():
                total += count_parameters(layer.body + layer.shortcut)
    return total


def _shape_after(layer: Layer, shape: Shape) -> Shape:
    match layer:
        case Dense():
            return (layer.outputs,)
        case Conv():
            return (*map(layer.output_size, shape[:-1], layer.kernel, strict=True), layer.outputs)
        case Embed():
            return (*shape, layer.outputs)
        case MaxPool():
            return (shape[0] // 2, shape[1] // 2, shape[2])
        case MeanOverImage() | MaxOverSequence():
            return shape[-1:]
        case Flatten():
            return (prod(shape),)
        case Residual():
            for inner in layer.body:
                shape = _shape_after(inner, shape)
    return shape


def multiply_adds(network: Network, shape: Shape) -> Iterator[int]:
    """Those of one sample's forward pass, for each layer that has a kernel or a table.

    Products with the zeros that a transposed convolution may insert are no useful work, and do not count.
    """
    for layer in network:
        after = _shape_after(layer, shape)
        match layer:
            case Dense():
                yield layer.inputs * layer.outputs
            case Conv():
                yield layer.kernel_weights * prod((shape if layer.transposed else after)[:-1])
            case Embed():
                yield 0
            case Residual():
                yield from multiply_adds(layer.body, shape)
                yield from multiply_adds(layer.shortcut, shape)
        shape = after
