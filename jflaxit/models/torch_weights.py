"""PyTorch's weights, from a safetensors file, into a Flax module. PyTorch itself is not needed."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jflaxit.errors import CheckpointError, ConfigError, MissingDataError

_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def hub_weights(repository: str) -> Path:
    """The `model.safetensors` of a Hugging Face repository, downloaded once into the Hub's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except OSError as error:
        raise MissingDataError(
            f"The weights of {repository} are not cached and could not be downloaded. Fetch "
            f"https://huggingface.co/{repository}/resolve/main/model.safetensors on another machine "
            f"and pass its path as `weights`. The cause: {error}"
        ) from error


def load_torch_weights(
    module: nnx.Module,
    path: str | os.PathLike[str],
    skip: str | Sequence[str] = (),
    rename: Callable[[str], str] = str,
) -> None:
    """Fill `module`'s parameters and batch statistics from a PyTorch `state_dict` saved as safetensors.

    Layers are matched by attribute path, and those of an `nnx.Sequential` by index, as in PyTorch. Kernels
    are transposed to Flax's order. `module` may be abstract (from `nnx.eval_shape`).

    Args:
        skip: Layers to leave out on both sides, such as `"fc"` for a new head.
        rename: Maps each name in the file to the module's, where they differ.

    Raises:
        CheckpointError: A name or shape does not match. The module is then unchanged.
    """
    if not isinstance(module, nnx.Module) or not isinstance(path, str | os.PathLike):
        raise ConfigError(
            "load_torch_weights takes a Flax module, such as net.module, and the path of a file from "
            "safetensors.torch.save_file(model.state_dict(), path)."
        )
    if not Path(path).is_file():
        raise MissingDataError(f"There is no weights file at {path}.")
    try:
        in_file = load_file(path)
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}). Download it again, or convert a "
            "PyTorch file with safetensors.torch.save_file(model.state_dict(), path)."
        ) from error

    stored = {rename(name): array for name, array in in_file.items()}
    prefixes = tuple(f"{layer}." for layer in ([skip] if isinstance(skip, str) else skip))
    wanted = {
        name: (variable, convert)
        for name, variable, convert in _variables(module)
        if not f"{name}.".startswith(prefixes)
    }
    problems = [f"{name} is not in the file" for name in wanted if name not in stored]
    problems += [
        f"{name} is not in the module"
        for name in stored
        if name not in wanted and not f"{name}.".startswith(prefixes)
        if not name.endswith("num_batches_tracked")
    ]
    sources = Counter(map(rename, in_file))
    problems += [
        f"rename gives {sources[name]} arrays the name {name}" for name in wanted if sources[name] > 1
    ]
    updates = []
    for name, (variable, convert) in wanted.items():
        if name in stored:
            array, current = convert(stored[name]), variable.get_value()
            if array.shape != current.shape:
                problems.append(
                    f"{name} has shape {array.shape} in the file and {current.shape} in the module"
                )
            updates.append((variable, array, current.dtype))
    if problems:
        more = f", and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise CheckpointError(
            f"{path} does not fit this {type(module).__name__}: {'; '.join(problems[:6])}{more}. "
            "Check that these are the network's weights; `skip` leaves layers out."
        )
    for variable, array, dtype in updates:
        variable.set_value(jnp.asarray(np.ascontiguousarray(array, dtype)))


def _variables(module: nnx.Module) -> Iterator[tuple[str, Any, Callable[[np.ndarray], np.ndarray]]]:
    """Each weight with its name in PyTorch, and the function that turns PyTorch's array into Flax's."""
    nodes = dict(nnx.iter_graph(module))
    for path, node in nodes.items():
        if not isinstance(node, nnx.Param | nnx.BatchStat) or node.get_value() is None:
            continue
        parts = [
            str(part)
            for i, part in enumerate(path[:-1])
            if not isinstance(nodes.get(path[:i]), nnx.Sequential)
        ]
        owner, leaf = nodes.get(path[:-1]), str(path[-1])
        convert: Callable[[np.ndarray], np.ndarray] = _kernel if leaf == "kernel" else np.asarray
        if leaf == "kernel" and isinstance(owner, nnx.ConvTranspose) and not owner.transpose_kernel:
            convert = _transposed_kernel
        yield ".".join([*parts, _TORCH_NAMES.get(leaf, leaf)]), node, convert


def _kernel(weight: np.ndarray) -> np.ndarray:
    """(out, in, *window) as (*window, in, out)."""
    return weight.transpose(*range(2, weight.ndim), 1, 0) if weight.ndim > 1 else weight


def _transposed_kernel(weight: np.ndarray) -> np.ndarray:
    """(in, out, *window) as (*window, in, out), mirrored: Flax correlates where PyTorch convolves."""
    return np.flip(_kernel(weight).swapaxes(-1, -2), tuple(range(weight.ndim - 2)))
