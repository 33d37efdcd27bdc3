"""Training and evaluation mode, by both of Flax's conventions."""

from flax import nnx

from jflaxit.language import signature_of

MODE_FLAGS = ("deterministic", "use_running_average")


def set_mode(module: nnx.Module, training: bool) -> None:
    """Flax's `eval()` sets attributes of those names, and its `view` passes them to each `set_view`."""
    (module.train if training else module.eval)()
    for _, layer in nnx.iter_modules(module):
        set_view = getattr(type(layer), "set_view", None)
        if set_view is None or set_view.__module__.startswith("flax."):
            continue
        parameters = signature_of(set_view).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if flags := [name for name in MODE_FLAGS if takes_any or name in parameters]:
            set_view(layer, **dict.fromkeys(flags, not training))
