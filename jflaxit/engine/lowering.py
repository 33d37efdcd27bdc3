"""What happens to a finished trace before XLA gets it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.extend import core

from jflaxit import fastcpu
from jflaxit.devices import Placement
from jflaxit.engine.precision import evaluate_in_bfloat16


@dataclass(frozen=True)
class Lowering:
    fast_cpu: bool = True
    precision: str = "float32"

    def is_for_cpu(self, placement: Placement) -> bool:
        return self.fast_cpu and placement.is_one_cpu

    def rewrite(self, jaxpr: core.Jaxpr, placement: Placement) -> core.Jaxpr:
        is_for_cpu = self.is_for_cpu(placement)
        if is_for_cpu:
            fastcpu.keep_freed_memory()
            jaxpr = jax.make_jaxpr(partial(fastcpu.evaluate, jaxpr))(*jaxpr.in_avals)
        if self.precision == "bfloat16":
            # A CPU has no routine for 16-bit convolutions, so rounding their operands would only cost time.
            narrowed = partial(evaluate_in_bfloat16, jaxpr, with_convolutions=not is_for_cpu)
            jaxpr = jax.make_jaxpr(narrowed)(*jaxpr.in_avals)
        return jaxpr

    def compiler_options(
        self, rewritten: core.Jaxpr, is_looped: bool, placement: Placement
    ) -> dict[str, Any] | None:
        return fastcpu.compiler_options(rewritten, is_looped) if self.is_for_cpu(placement) else None
