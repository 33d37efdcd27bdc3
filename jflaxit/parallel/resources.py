"""The cores, devices and JAX settings that a run's process starts with."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# A run does not execute the top of the user's script, which is where these are set.
_JAX_OPTIONS = (
    "jax_compilation_cache_dir",
    "jax_debug_nans",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_threefry_partitionable",
)
# These describe this machine, so an executor's workers keep their own.
_LOCAL_JAX_OPTIONS = ("jax_num_cpu_devices", "jax_platforms")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def share_cores(cores: list[int], shares: int) -> list[list[int]]:
    """Shares that are disjoint and use every core or, if there are too few, single cores in turn."""
    count = len(cores)
    if shares > count:
        return [[cores[share % count]] for share in range(shares)]
    return [cores[share * count // shares : (share + 1) * count // shares] for share in range(shares)]


def thread_limits(cores: list[int]) -> dict[str, str]:
    return dict.fromkeys(_THREAD_COUNTS, str(len(cores))) if cores else {}


def jax_options(is_local: bool) -> dict[str, str]:
    """This process's settings, as the environment variables that JAX reads."""
    values = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    names = _JAX_OPTIONS + (_LOCAL_JAX_OPTIONS if is_local else ())
    return {name.upper(): str(values[name]) for name in names if values.get(name) is not None}


@contextmanager
def shared_compilations() -> Iterator[dict[str, str]]:
    """The variables that let the runs on this machine reuse each other's compiled programs."""
    with tempfile.TemporaryDirectory(prefix="jflaxit-compiled-") as folder:
        ours = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        yield {name: os.environ.get(name, value) for name, value in ours.items()}


def has_nvidia_gpus() -> bool:
    """Whether JAX would use them. Asking JAX would take their memory."""
    plugins = entry_points(group="jax_plugins")
    return bool(shutil.which("nvidia-smi")) and any("cuda" in plugin.name for plugin in plugins)


def isolate_devices(ids: Any, environment: Mapping[str, str]) -> tuple[Any, dict[str, str]]:
    """The `gpu_ids_abs` that a run is to use, and the variables that hide other devices from it."""
    # Runs may share a GPU, and JAX would give three quarters of it to the first.
    shared = {"XLA_PYTHON_CLIENT_PREALLOCATE": environment.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")}
    if ids is None or isinstance(ids, str):
        return ids, shared
    if not ids:
        return ids, {"JAX_PLATFORMS": "cpu"}
    if environment.get("JAX_PLATFORMS") == "cpu" or not has_nvidia_gpus():
        return ids, shared
    names = [str(index) for index in ids]
    if (allotted := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        visible = allotted.split(",") if allotted else []
        if max(ids) >= len(visible):
            return ids, shared  # The trainer refuses them, and lists the devices that there are.
        names = [visible[index] for index in ids]
    # Naming the platform makes a GPU that is not there an error, where JAX would fall back to the CPU.
    return list(range(len(ids))), shared | {
        "CUDA_VISIBLE_DEVICES": ",".join(names),
        "JAX_PLATFORMS": "cuda,cpu",
    }
