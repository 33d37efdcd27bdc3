"""One view of the mutable things that hold Python values: dicts, lists, objects, classes, closure cells."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any


class Holder:
    """Remembers what something held when it was surveyed, and can put that back."""

    zone: Any = None

    def __init__(
        self,
        path: str,
        template: str,
        read: Callable[[], dict[Any, Any]],
        put: Callable[[Any, Any], None],
        remove: Callable[[Any], Any],
        is_sequence: bool = False,
    ) -> None:
        self.path, self._template, self.is_sequence = path, template, is_sequence
        self.is_container = template.startswith("[")
        self.read, self.put, self.remove = read, put, remove
        self.original = read()

    def path_of(self, key: Any) -> str:
        return self.path + self._template.format(key)

    def reset(self, content: dict[Any, Any]) -> None:
        current = self.read()
        for key in reversed(current):
            if key not in content:
                self.remove(key)
        for key, value in content.items():
            if key not in current or current[key] is not value:
                self.put(key, value)


def holder_of_items(path: str, items: dict | list) -> Holder:
    if isinstance(items, dict):
        return Holder(path, "[{!r}]", lambda: dict(items), items.__setitem__, items.pop)

    def put(index: int, value: Any) -> None:
        items[index : index + 1] = [value]

    return Holder(path, "[{}]", lambda: dict(enumerate(items)), put, items.pop, is_sequence=True)


def holder_of_cell(path: str, cell: types.CellType) -> Holder:
    def read() -> dict[str, Any]:
        try:
            return {"cell_contents": cell.cell_contents}
        except ValueError:  # The variable has not been assigned yet.
            return {}

    return Holder(
        path, "", read, lambda key, value: setattr(cell, key, value), lambda key: delattr(cell, key)
    )


def holder_of_arguments(path: str, function: functools.partial | types.FunctionType) -> Holder:
    """The positional arguments that a partial has been given, or the defaults of a function."""
    name = "args" if isinstance(function, functools.partial) else "__defaults__"

    def put(_: str, arguments: tuple) -> None:
        if isinstance(function, functools.partial):
            function.__setstate__((function.func, arguments, function.keywords, vars(function)))  # type: ignore[attr-defined]
        else:
            function.__defaults__ = arguments

    return Holder(path, ".{}", lambda: {name: getattr(function, name)}, put, lambda _: None)


def holder_of_attributes(path: str, owner: Any, names: Iterable[str] | None = None) -> Holder:
    """The attributes of an object or class, or the entries of a module's globals; all, or those named."""
    held = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    slots = {
        name: slot
        for cls in ([] if isinstance(owner, dict | type) else type(owner).__mro__)
        if "__slots__" in vars(cls)
        for name, slot in vars(cls).items()
        if isinstance(slot, types.MemberDescriptorType)
    }

    def read() -> dict[str, Any]:
        if names is not None:
            return {name: held[name] for name in names if name in held}
        return dict(held) | {name: getattr(owner, name) for name in slots if hasattr(owner, name)}

    # Past the object's own __setattr__, which may be frozen or have effects.
    def put(name: str, value: Any) -> None:
        if isinstance(owner, type):
            setattr(owner, name, value)
        elif name in slots:
            slots[name].__set__(owner, value)
        else:
            held[name] = value

    def remove(name: str) -> None:
        if isinstance(owner, type) or name in slots:
            delattr(owner, name)
        else:
            del held[name]

    return Holder(path, ".{}", read, put, remove)
