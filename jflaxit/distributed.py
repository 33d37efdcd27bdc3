"""Several processes as one run, on JAX's distributed runtime. See docs/scale.md."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jflaxit import errors

# How Slurm and Open MPI tell a process the size of its job.
_SIZE_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_MESSAGE_BYTES = 4096


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> None:
    """Join the other processes of the job. Call it first, before any array or network is made.

    The arguments are those of `jax.distributed.initialize`, which finds them by itself under Slurm and
    Open MPI. Without them and outside such a job, this does nothing.
    """
    if coordinator_address is not None or launched_processes() > 1:
        jax.distributed.initialize(coordinator_address, num_processes, process_id, **options)


def launched_processes() -> int:
    return max(int(os.environ.get(name, 1)) for name in _SIZE_VARIABLES)


def on_host(array: Any) -> np.ndarray:
    """The whole array. If other processes hold parts of it, they must all call this too."""
    if is_readable(array):
        return np.asarray(array)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(array, tiled=True)


def is_readable(array: Any) -> bool:
    """Whether this process can read all of an array by itself."""
    return not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated


class Team:
    """The processes that own a run's devices. The first leads: it alone writes to the logdir."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.size = len({device.process_index for device in devices})
        if 1 < self.size < jax.process_count():
            raise errors.ConfigError('Some processes of the job would have no device. Use gpu_ids_abs="all".')
        self.rank = jax.process_index() if self.size > 1 else 0

    def maximum(self, *numbers: int) -> list[int]:
        """Each number's greatest value among the processes. This waits for all of them."""
        if self.size == 1:
            return list(numbers)
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()

    def wait_for_all(self) -> None:
        self.maximum(0)

    def from_leader(self, tree: Any) -> Any:
        from jax.experimental import multihost_utils

        return jax.tree.map(
            lambda new, old: new.astype(old.dtype), multihost_utils.broadcast_one_to_all(tree), tree
        )

    def leader_decides(self, decide: Callable[[], str]) -> str:
        """Run `decide` in the leader alone. Every process gets its answer, or raises its error."""
        if self.size == 1:
            return decide()
        failure, text = None, ""
        try:
            text = ":" + decide() if self.rank == 0 else ""
        except Exception as error:
            failure, text = error, f"{type(error).__name__}:{error}"
        message = np.frombuffer(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
        kind, _, answer = (
            self.from_leader(message).tobytes().rstrip(b"\0").decode(errors="ignore").partition(":")
        )
        if kind:
            raise failure or getattr(errors, kind, errors.JflaxitError)(answer)
        return answer

    def exit_at_once_if_uncaught(self) -> None:
        """JAX's exit waits minutes for the other processes, which may be waiting for this one's gradients."""
        if self.size == 1:
            return
        report = sys.excepthook

        def report_and_exit(*error: Any) -> None:
            report(*error)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

        sys.excepthook = report_and_exit
