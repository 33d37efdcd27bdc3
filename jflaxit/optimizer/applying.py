"""One update by an Optax rule that is built anew for each rate."""

from typing import Any

import jax
import optax

from jflaxit.errors import ConfigError


def _holds_settings(node: Any) -> bool:
    return hasattr(node, "hyperparams")


def _with_present_settings(state: Any, fresh: Any) -> Any:
    """`optax.inject_hyperparams` would go on with the rate that its state was made with."""

    def renewed(old: Any, new: Any) -> Any:
        if not _holds_settings(old):
            return old
        inner = _with_present_settings(old.inner_state, new.inner_state)
        return old._replace(hyperparams=new.hyperparams, inner_state=inner)

    return jax.tree.map(renewed, state, fresh, is_leaf=_holds_settings)


def apply_rule(rule: optax.GradientTransformation, grads: Any, state: Any, weights: Any) -> tuple[Any, Any]:
    """The changes to the weights, and the rule's next state."""
    if any(map(_holds_settings, jax.tree.leaves(state, is_leaf=_holds_settings))):
        state = _with_present_settings(state, rule.init(weights))
    try:
        return rule.update(grads, state, weights)
    except TypeError as error:
        if "required keyword-only argument" not in str(error):
            raise
        raise ConfigError(
            f"This optimizer needs more than gradients, as a line search does ({error}). Choose one that "
            'does not, such as "Adam". To lower the rate on a plateau, set opt.lr in valid_epoch.'
        ) from error
