"""A trainer's own attributes as JSON plus arrays. Nothing is pickled, so loading runs no code."""

import random
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflaxit.checks import holds_numbers
from jflaxit.devices import is_key
from jflaxit.language import frozendict, is_dict
from jflaxit.model.binding import belongs_to_a_model

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


class UnsavableError(TypeError):
    """The value is of a kind that a checkpoint cannot hold."""


def encode(value: Any, arrays: list[Any], admits: Callable[[Any], bool] = lambda value: False) -> Any:
    """`value` in JSON's types, with its arrays appended to `arrays`. `admits` lets in other objects."""

    def inner(member: Any) -> Any:
        return encode(member, arrays, admits)

    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _encode_array(value, arrays)
    if type(value) in (bool, int, float, str, type(None)):
        return value
    for kind, cls in _SEQUENCES.items():
        if isinstance(value, cls):
            return [kind, [inner(member) for member in value]]
    if is_dict(value):
        kind = "frozendict" if isinstance(value, frozendict) else "dict"
        return [kind, [[inner(key), inner(member)] for key, member in value.items()]]
    if isinstance(value, nnx.State):
        return ["flax_state", inner(value.raw_mapping)]
    if is_own_variable(value):
        return ["variable", inner(value.get_raw_value()), type(value).__name__]
    if isinstance(value, np.random.Generator):
        return ["generator", inner(value.bit_generator.state)]
    if isinstance(value, np.random.RandomState) or value is np.random:
        return ["random_state", inner(value.get_state())]
    if isinstance(value, random.Random) or value is random:
        return ["random", inner(value.getstate())]
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if admits(value) and has_methods and not isinstance(value, nnx.Rngs):  # Those have every attribute.
        return ["state_dict", inner(value.state_dict())]
    if admits(value) and (attributes := attributes_of(value)):
        # What cannot be saved, such as a function or a model, is the constructor's to set.
        saved = {}
        for name, member in attributes.items():
            with suppress(UnsavableError):
                saved[name] = encode(member, arrays, lambda other: other is not value and admits(other))
        return ["object", saved]
    raise UnsavableError(type(value).__name__)


def is_own_variable(value: Any) -> bool:
    """A Flax variable that is not saved as part of a Model."""
    return isinstance(value, nnx.Variable) and not belongs_to_a_model(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in slots too."""
    slots = [
        name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__"
    ]
    return getattr(value, "__dict__", {}) | {
        name: getattr(value, name) for name in slots if hasattr(value, name)
    }


def _encode_array(value: Any, arrays: list[Any]) -> Any:
    if is_key(value):
        arrays.append(jax.random.key_data(value))
        return ["key", len(arrays) - 1, str(jax.random.key_impl(value))]
    if not holds_numbers(value):
        raise UnsavableError(f"array of {value.dtype}")
    arrays.append(value if isinstance(value, jax.Array) else np.array(value))
    kind = "jax" if isinstance(value, jax.Array) else "numpy" if isinstance(value, np.ndarray) else "scalar"
    return [kind, len(arrays) - 1]


def decode(encoded: Any, arrays: list[Any], current: Any) -> Any:
    """The value again. Containers and objects are filled in place, so whatever refers to them still does."""
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded[:2]
    if kind in _SEQUENCES:
        old = list(current) if isinstance(current, list | tuple) else []
        members = [decode(each, arrays, old[i] if i < len(old) else None) for i, each in enumerate(content)]
        if kind == "tuple" or not isinstance(current, _SEQUENCES[kind]):
            return getattr(current, "_make", _SEQUENCES[kind])(members)
        current.clear()
        (current.update if kind == "set" else current.extend)(members)
        return current
    if kind in ("dict", "frozendict"):
        current = current if is_dict(current) else {}
        pairs = [(decode(key, arrays, None), member) for key, member in content]
        entries = {key: decode(member, arrays, current.get(key)) for key, member in pairs}
        if kind == "frozendict" or isinstance(current, frozendict):
            return frozendict(entries) if kind == "frozendict" else entries
        current.clear()
        current.update(entries)
        return current
    if kind == "flax_state":
        return nnx.State(decode(content, arrays, None))
    if kind == "variable":
        return _variable(decode(content, arrays, None), encoded[2], current)
    if kind == "key":
        return jax.random.wrap_key_data(arrays[content], impl=encoded[2])
    if kind in ("jax", "numpy", "scalar"):
        array = np.array(arrays[content])
        if kind == "numpy" and _can_hold(current, array):
            current[...] = array
            return current
        return jnp.asarray(array) if kind == "jax" else array if kind == "numpy" else array[()]
    return _load_into(kind, content, arrays, current)


def _variable(value: Any, class_name: str, current: Any) -> nnx.Variable:
    if is_own_variable(current):
        current.set_raw_value(value)
        return current
    classes: list[Any] = [nnx.Variable]
    for cls in classes:
        classes += cls.__subclasses__()
    return next((cls for cls in classes if cls.__name__ == class_name), nnx.Variable)(value)


def _can_hold(current: Any, array: np.ndarray) -> bool:
    is_writable = isinstance(current, np.ndarray) and current.flags.writeable
    return is_writable and (current.shape, current.dtype) == (array.shape, array.dtype)


def _load_into(kind: str, content: Any, arrays: list[Any], current: Any) -> Any:
    if kind == "object":
        for name, member in content.items():
            object.__setattr__(current, name, decode(member, arrays, getattr(current, name, None)))
        return current
    state = decode(content, arrays, None)
    if kind == "generator":
        current = current or np.random.default_rng()
        current.bit_generator.state = state
    elif kind == "random_state":
        current = current or np.random.RandomState()
        current.set_state(state)
    elif kind == "random":
        current = current or random.Random()
        current.setstate(state)
    else:
        current.load_state_dict(state)
    return current
