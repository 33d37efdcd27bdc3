"""Faster forms, for a CPU, of the operations on which XLA is slow."""

from jflaxit.fastcpu.allocator import keep_freed_memory
from jflaxit.fastcpu.direct import is_fast_in_a_loop
from jflaxit.fastcpu.rewrite import evaluate, has_convolution
from jflaxit.fastcpu.scratch import needs_much_scratch, on_calling_thread

#: For `jax.jit`. By default XLA uses only half of an AVX-512 register, and that of JAX 0.10 drops the
#: barriers that the forms rely on before it fuses.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_disable_hlo_passes": "cse_barrier_expander"}

__all__ = [
    "COMPILER_OPTIONS",
    "evaluate",
    "has_convolution",
    "is_fast_in_a_loop",
    "keep_freed_memory",
    "needs_much_scratch",
    "on_calling_thread",
]
