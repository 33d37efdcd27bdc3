"""Finds the models, optimizers and datasets among a trainer's attributes, so that none needs registering."""

from collections.abc import Iterator
from typing import Any

from jflaxit.dataset import DataLoadersFactory
from jflaxit.dataset.factory import SPLITS
from jflaxit.engine import is_users_object
from jflaxit.errors import ConfigError
from jflaxit.language import is_dict
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer

_DEPTH = 2
_TEMPLATES = ("jflaxit.trainer.base", "jflaxit.trainer.single.", "jflaxit.trainer.gan.")
_HOW: dict[type, str] = {
    Model: "Wrap a Flax module: Model(module).",
    Optimizer: 'Make one: Optimizer(net.parameters(), "Adam", lr=1e-3).',
    DataLoadersFactory: "Wrap your data: DataLoadersFactory.from_datasets(train, valid).",
}


def _members(trainer: Any, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield name, value
    if not (isinstance(value, list | tuple) or is_dict(value)):
        value = getattr(value, "__dict__", {}) if is_users_object(value, trainer) else {}
    if depth and len(value) <= 1000:
        for key, member in value.items() if is_dict(value) else enumerate(value):
            yield from _members(trainer, f"{name}.{key}", member, depth - 1)


def find[Kind](trainer: Any, kind: type[Kind]) -> dict[str, Kind]:
    """Each instance of `kind` once, by its first name: "net", or "teachers.0" in a list, dict or object."""
    found: dict[int, tuple[str, Kind]] = {}
    for attribute, value in vars(trainer).items():
        for name, member in _members(trainer, attribute, value, _DEPTH):
            if isinstance(member, kind):
                found.setdefault(id(member), (name, member))
    return dict(found.values())


def models_of(trainer: Any) -> dict[str, Model]:
    """Those on attributes, and any other that an optimizer trains."""
    models = find(trainer, Model)
    for name, opt in find(trainer, Optimizer).items():
        for index, model in enumerate(opt.params.models):
            if model not in models.values():
                models[f"{name}.model{index}"] = model
    return models


def data_parts_of(trainer: Any) -> dict[str, tuple[DataLoadersFactory, str]]:
    """Where each thing lives that makes batches and that no checkpoint holds, as "datasets.augment"."""
    parts = [
        "augment",
        "collate_fn",
        *(f"{kind}_{split}" for kind in ("dataset", "loader") for split in SPLITS),
    ]
    factories = find(trainer, DataLoadersFactory).items()
    return {f"{name}.{part}": (data, part) for name, data in factories for part in parts}


def unwrapped(dataset: Any) -> list[Any]:
    """The objects that a dataset consists of: itself, and what a wrapper such as a subset holds."""
    layers: list[Any] = []
    while hasattr(dataset, "__dict__") and not any(dataset is layer for layer in layers):
        layers.append(dataset)
        dataset = vars(dataset).get("dataset")
    return layers


def align_averages(trainer: Any) -> None:
    """Have the models use the moving averages of the trainer's optimizers, not those of a replaced one."""
    optimizers = sorted(find(trainer, Optimizer).values(), key=lambda opt: bool(opt.averages))
    for opt in optimizers:
        opt.claim_averages(replacing=True)
    trained = {member.cell for opt in optimizers for member in opt.params.members}
    for model in models_of(trainer).values():
        model.is_teacher = trained.isdisjoint(model.binding.cells.values())


def stateful_parts(trainer: Any) -> dict[str, Model | Optimizer]:
    return {**models_of(trainer), **find(trainer, Optimizer)}


def checked_part[Kind](name: str, value: Any, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be a {kind.__name__}, got {type(value).__name__}. {_HOW[kind]}")
    return value


def is_overridden(trainer: Any, method: str) -> bool:
    """Whether a method is none of the templates' own."""
    return not getattr(type(trainer), method).__module__.startswith(_TEMPLATES)
