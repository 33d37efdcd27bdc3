import os
import platform
import subprocess
import sys

import pytest

from jflaxit.fastcpu import allocator

# The file alone, to spare importing JAX. It prints the page faults of a second block of 64 MiB.
SCRIPT = f"""
import resource, runpy
runpy.run_path({allocator.__file__!r})["keep_freed_memory"]()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    b"1" * (64 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")


def page_faults(**settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    return int(subprocess.check_output([sys.executable, "-c", SCRIPT], env=inherited | settings))


def test_a_freed_block_is_reused_without_page_faults():
    assert page_faults() < 16


def test_a_users_own_allocator_settings_are_left_alone():
    assert page_faults(MALLOC_ARENA_MAX="2") >= 32
