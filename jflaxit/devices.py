"""From `gpu_ids_abs` to devices, and where arrays go on them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding

from jflaxit.errors import ConfigError
from jflaxit.positions import is_count

DeviceIds = Sequence[int] | str | None


def resolve_devices(gpu_ids_abs: DeviceIds) -> list[Any]:
    """None is the first accelerator, else the CPU; [] the CPU; a list those devices; "all" all."""
    if gpu_ids_abs is None:
        return jax.local_devices()[:1]
    if isinstance(gpu_ids_abs, str) and gpu_ids_abs == "all":
        return list(jax.devices())
    is_list = isinstance(gpu_ids_abs, list | tuple | range)
    if is_list and not gpu_ids_abs:
        return jax.local_devices(backend="cpu")[:1]
    available = jax.devices()
    if not (
        is_list
        and all(is_count(index, 0) and int(index) < len(available) for index in gpu_ids_abs)
        and len(set(gpu_ids_abs)) == len(gpu_ids_abs)
    ):
        listing = ", ".join(f"{index} ({describe_devices([d])})" for index, d in enumerate(available))
        raise ConfigError(
            f"gpu_ids_abs={gpu_ids_abs!r} is not a list of distinct devices of this machine, which has: "
            f'{listing}. Also valid: None (the first device), [] (the CPU) and "all".'
        )
    return [available[int(index)] for index in gpu_ids_abs]


def describe_devices(devices: Sequence[Any]) -> str:
    return ", ".join(
        f"{d.platform}:{d.id}" + ("" if d.platform == "cpu" else f" {d.device_kind}") for d in devices
    )


class Placement:
    """State is copied to every device; a batch is split among them along its first axis."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.state: Sharding = make_single_device_sharding(devices[0])
        self._rows = self.state
        if len(devices) > 1:
            mesh = Mesh(np.array(devices), ("batch",))
            self.state = NamedSharding(mesh, PartitionSpec())
            self._rows = NamedSharding(mesh, PartitionSpec("batch"))

    @property
    def is_one_cpu(self) -> bool:
        return len(self.devices) == 1 and self.devices[0].platform == "cpu"

    def of_batch(self, array: Any) -> Sharding:
        # Rows that do not divide evenly go whole to every device: no padding, so nothing is miscounted.
        divides = np.ndim(array) > 0 and len(array) % len(self.devices) == 0
        return self._rows if divides else self.state
