"""Faster forms, for a CPU, of the operations on which XLA is slow."""

from jflaxit.fastcpu.allocator import keep_freed_memory
from jflaxit.fastcpu.rewrite import evaluate

#: For `jax.jit`. By default XLA uses only half of an AVX-512 register.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

__all__ = ["COMPILER_OPTIONS", "evaluate", "keep_freed_memory"]
