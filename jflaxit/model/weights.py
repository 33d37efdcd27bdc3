"""The weights file: safetensors, one tensor per dotted name, with a format version in its metadata."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jflaxit.errors import CheckpointError
from jflaxit.logdir import replacing

FORMAT_VERSION = 1
_VERSION_KEY = "jflaxit_weights_version"


def point_parts(model_name: str, epoch: int) -> tuple[str, str]:
    """Where in a logdir a model's weights of an epoch are."""
    return "checkpoint", f"Weights_{model_name}_{int(epoch)}.safetensors"


def write_weights(path: str | os.PathLike, weights: Mapping[str, Any]) -> None:
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {name: np.array(value, order="C", copy=None) for name, value in weights.items()}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(tensors, {_VERSION_KEY: str(FORMAT_VERSION)}))


def read_weights(path: str | os.PathLike) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, "1")
            if version != str(FORMAT_VERSION):
                raise CheckpointError(
                    f"{path} has weights format {version}, and this jflaxit reads format {FORMAT_VERSION}. "
                    "Upgrade jflaxit."
                )
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is not a whole safetensors file ({error}). Give a file written by save_weights()."
        ) from error


def check_fit(source: str, found: Mapping[str, Any], wanted: Mapping[str, Any], strict: bool = True) -> None:
    """Raise, naming what differs, unless the arrays of `found` can replace those of `wanted`."""
    kernels = (
        name.removesuffix("kernel") for name in wanted if name.endswith("kernel") and name not in found
    )
    if any(f"{layer}weight" in found for layer in kernels):
        raise CheckpointError(
            f"{source} has PyTorch's names. Load it with jflaxit.models.load_torch_weights."
        )
    shared = [name for name in wanted if name in found]
    problems = {
        "with another shape": [
            f"{name} {np.shape(found[name])} instead of {np.shape(wanted[name])}"
            for name in shared
            if np.shape(found[name]) != np.shape(wanted[name])
        ]
    }
    if strict or not shared:
        problems["missing from it"] = [name for name in wanted if name not in found]
        problems["only in it"] = [name for name in found if name not in wanted]
    details = [
        f"{len(names)} {kind}: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}"
        for kind, names in problems.items()
        if names
    ]
    if details:
        raise CheckpointError(
            f"{source} does not fit, so nothing was loaded. Arrays: {'; '.join(details)}. "
            "Build the networks and optimizers as they were when it was saved, also those made in mid-run."
        )
