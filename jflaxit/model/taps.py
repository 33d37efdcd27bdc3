"""Lets the layers of a throw-away module report what goes into and out of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

from flax import nnx

from jflaxit.model.binding import dotted

#: Is given a call's positional arguments and its output.
Report = Callable[[tuple, Any], None]


def layers_of(module: nnx.Module) -> dict[str, nnx.Module]:
    """Every layer below `module`, by its dotted name."""
    modules = nnx.iter_modules(module)
    return {
        dotted(path): layer for path, layer in modules if path and not isinstance(layer, nnx.List | nnx.Dict)
    }


def tap(layer: nnx.Module, report: Report) -> None:
    """Make a layer report its calls. It keeps its attributes and type, which its parent may rely on."""
    if callable(layer):
        object.__setattr__(layer, "__class__", _tapped(type(layer)))
        layer.report_call = report  # type: ignore[attr-defined]


@cache
def _tapped(kind: type[Any]) -> type:
    class Tapped(kind):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            output = super().__call__(*args, **kwargs)
            self.report_call(args, output)
            return output

    Tapped.__name__ = kind.__name__
    return Tapped
