import gc
import os
import signal
import tempfile

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The tests compile thousands of tiny programs, so they ask for quick compilation instead of quick code.
QUICK = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
# They run on a GPU where there is one. Many processes share it, and the oracles compute in full float32.
os.environ.setdefault("XLA_FLAGS", QUICK + " --xla_gpu_enable_triton_gemm=false")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The Hub's HTTP client fails on a timeout of over 24 days, which is a common way to say "never".
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
# Tracing makes so many objects that collecting them at Python's usual pace takes a tenth of the suite's time.
gc.set_threshold(100_000)


def pytest_configure(config):
    """Many tests and their processes compile the same programs, so they share a cache for one run."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="jflaxit-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        # A process may meet an entry that another is writing. JAX then compiles that program itself.
        os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"


# A job started in the background inherits an ignored Ctrl-C, which some tests press.
signal.signal(signal.SIGINT, signal.default_int_handler)
