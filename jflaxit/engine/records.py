"""What a step reports, and the checks on what hooks return."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.errors import HookError
from jflaxit.monitor.loger import FIXED_COLUMNS


class Tag(NamedTuple):
    """Names a record. The engine itself emits the kinds "metrics", "update" and "check"."""

    kind: str
    name: str
    #: For an "update", the optimizer.
    source: Any = None


class Emitted(NamedTuple):
    """The records of some consecutive steps, still on the device."""

    first_tick: int
    steps: int
    #: Samples in each of the steps.
    samples: int
    records: list[tuple[Tag, dict[str, Any]]]
    #: Whether the values have a leading axis, of which the first `steps` entries are filled.
    stacked: bool = False

    def is_ready(self) -> bool:
        values = (value for _, record in self.records for value in record.values())
        return all(value.is_ready() for value in values if hasattr(value, "is_ready"))

    def fetch(self) -> list[tuple[Tag, dict[str, np.ndarray]]]:
        """Each value with one row per step. This waits for the device."""
        rows = slice(self.steps) if self.stacked else None
        return [(tag, {k: np.asarray(v)[rows] for k, v in record.items()}) for tag, record in self.records]


def name_of(hook: Callable) -> str:
    return getattr(getattr(hook, "func", hook), "__name__", repr(hook))


def _describe(value: Any) -> str:
    return f"an array of shape {value.shape}" if hasattr(value, "shape") else f"a {type(value).__name__}"


def _is_number(value: Any) -> bool:
    return isinstance(value, bool | int | float | np.number | np.bool_ | np.ndarray | jax.Array)


def checked_metrics(hook_name: str, var_dic: Any) -> dict[str, jax.Array]:
    if not isinstance(var_dic, Mapping):
        raise HookError(
            f"{hook_name} must give its metrics as a dict such as {{'ACC': accuracy}}, "
            f"but gave {_describe(var_dic)}."
        )
    metrics = {}
    for key, value in var_dic.items():
        if not isinstance(key, str) or key in FIXED_COLUMNS:
            raise HookError(
                f"{hook_name} has the metric key {key!r}. Keys must be strings other than {FIXED_COLUMNS}."
            )
        if "Tracer" in key or "Traced<" in key:
            # Not a HookError: the engine answers this by tracing again with the number as a constant.
            raise TypeError(f"{hook_name} formats a computed value into the metric key {key!r}.")
        if not _is_number(value) or np.prod(np.shape(value)) != 1:
            raise HookError(
                f"{hook_name} gave {_describe(value)} for the metric {key!r}, which must be one number. "
                "Take its mean over the batch."
            )
        metric = jnp.reshape(jnp.asarray(value), ())
        is_count = jnp.issubdtype(metric.dtype, jnp.integer)
        metrics[key] = metric if is_count else metric.astype(jnp.promote_types(metric.dtype, jnp.float32))
    return metrics


def call_loss_hook(hook: Callable[[], Any]) -> tuple[jax.Array, dict[str, jax.Array]]:
    name, result = name_of(hook), hook()
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise HookError(
            f"{name} must return (loss, var_dic), such as `return loss, {{'LOSS': loss}}`, "
            f"but returned {_describe(result)}."
        )
    loss, var_dic = result
    if not _is_number(loss) or np.shape(loss) != ():
        raise HookError(f"{name} must return a scalar loss, but it is {_describe(loss)}. Take its .mean().")
    if not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
        raise HookError(f"{name} returned a loss of type {jnp.result_type(loss)}, which has no gradient.")
    return jnp.asarray(loss), checked_metrics(name, var_dic)
