"""From an optimizer's name or factory, and its arguments, to a function of the learning rate."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any

import optax

from jflaxit.errors import ConfigError
from jflaxit.language import signature_of
from jflaxit.optimizer.pytorch_rules import PYTORCH_RULES

Factory = Callable[..., optax.GradientTransformation]

# These choose among PyTorch's implementations of one rule, so they change nothing here.
_IMPLEMENTATION_FLAGS = ("foreach", "fused", "capturable", "differentiable")
_OWN_KEYWORDS = "lr, lr_decay, decay_position, lr_reset, clip_norm, clip_value, accumulate, ema, freeze"


def _optax_factories() -> dict[str, Factory]:
    return {
        name: function
        for name, function in vars(optax).items()
        if inspect.isfunction(function)
        and "learning_rate" in signature_of(function).parameters
        and not name.startswith("scale_by")
    }


def _unknown(kind: str, given: str, valid: list[str]) -> str:
    close = difflib.get_close_matches(given, valid, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {given!r}.{hint} Valid: {', '.join(valid) or 'none'}."


def find_rule(optimizer: str | Factory, hparams: dict[str, Any]) -> tuple[str, Factory]:
    """The rule's name, and a function that builds it from the rate alone."""
    if isinstance(optimizer, str):
        known = PYTORCH_RULES if optimizer in PYTORCH_RULES else PYTORCH_RULES | _optax_factories()
        if optimizer not in known:
            raise ConfigError(_unknown("optimizer", optimizer, list(known)))
        name, factory = optimizer, known[optimizer]
        if optimizer in PYTORCH_RULES:
            hparams = {key: value for key, value in hparams.items() if key not in _IMPLEMENTATION_FLAGS}
    elif callable(optimizer):
        name, factory = getattr(optimizer, "__name__", type(optimizer).__name__), optimizer
    else:
        raise ConfigError(
            "optimizer must be a name or a function of the learning rate, so that the rate can change: "
            "pass optax.adam or `lambda learning_rate: optax.chain(...)`, not optax.adam(1e-3)."
        )
    arguments = signature_of(factory).parameters
    by_keyword = "learning_rate" in arguments
    valid = [key for key in arguments if key != "learning_rate"] if by_keyword else list(arguments)[1:]
    if not any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values()):
        for key in hparams.keys() - valid:
            raise ConfigError(f"{_unknown(f'{name} argument', key, valid)} For any rule: {_OWN_KEYWORDS}.")

    def build(rate: Any) -> optax.GradientTransformation:
        return factory(learning_rate=rate, **hparams) if by_keyword else factory(rate, **hparams)

    return name, build
