"""Catches a forward pass that sets a parameter from its input, as if that would be kept."""

import jax

from jflaxit.equations import pruned
from jflaxit.errors import HookError
from jflaxit.model import Model
from jflaxit.model.binding import dotted


def refuse_parameters_set_from_input(model: Model, method: str, args: tuple, kwargs: dict) -> None:
    """A mask or a clip gives the same in every call, and `nnx.remat` hands back what it was given."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def reassigned(given: dict[int, jax.Array]) -> dict[int, jax.Array]:
        copy = model.copy(model.values(), key=None)
        copy.call(method, *jax.tree.unflatten(structure, [given.get(*each) for each in enumerate(leaves)]))
        copy.changes(parameters=False)
        return copy.reassigned

    jaxpr, shapes = jax.make_jaxpr(reassigned, return_shape=True)(arrays)

    def reads_input(among: list[int]) -> bool:
        return any(pruned(jaxpr, [index in among for index in shapes])[1][len(jaxpr.consts) :])

    if reads_input(list(shapes)):
        name = dotted(model.binding.layout.paths[next(index for index in shapes if reads_input([index]))])
        raise HookError(
            f"The forward pass of {model.name} sets the parameter {name} from its input, and that would hold "
            "for this call alone. To keep it, make it an nnx.Variable, or set it through self.net.module in "
            "a hook. For this call alone, use a local variable."
        )
