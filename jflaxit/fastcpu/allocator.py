"""Stop glibc from handing a step's scratch memory back to the system after every step."""

import ctypes
import functools
import os
import platform

# The parameters of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEPT_BYTES = 1 << 30


@functools.cache
def keep_freed_memory() -> None:
    """Let the process reuse freed blocks of up to 1 GiB.

    XLA allocates its scratch memory at each call. By default glibc maps a large block afresh, and the step
    then takes a page fault for every 4 KiB of it. A user's own settings of the allocator are left alone.
    """
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if (
        is_tuned
        or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
        or platform.libc_ver()[0] != "glibc"
    ):
        return
    # The arenas are left as they are: with only one, XLA's threads wait for each other in small steps.
    mallopt = ctypes.CDLL(None).mallopt
    if not mallopt(_MMAP_THRESHOLD, _KEPT_BYTES):
        # Older releases refuse a threshold above 32 MiB.
        mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, _KEPT_BYTES)
