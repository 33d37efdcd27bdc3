"""The entrants. Each module has `run(workload, train, valid, clock)`, which returns its count of parameters.

All do the same work: shuffled float32 batches from memory, Adam, and after each epoch the validation loss
(and a classifier's accuracy). A GAN step runs the generator once, updates the discriminator by the
least-squares loss, then the generator against the new discriminator.
"""

from typing import NamedTuple


class Runner(NamedTuple):
    module: str
    uses_jax: bool
    #: A trainer that speeds are compared with.
    is_rival: bool = False
    #: It runs XLA's own convolutions, and so only a workload's `plain_xla_share`.
    is_plain_xla: bool = False

    @property
    def hidden(self) -> tuple[str, ...]:
        """The large packages that it does not need."""
        return ("tensorflow", "sklearn", *(("torch", "pandas") if self.uses_jax else ("jax",)))


RUNNERS = {
    "jflaxit": Runner("with_jflaxit", uses_jax=True),
    "jdit": Runner("with_jdit", uses_jax=False, is_rival=True),
    "lightning": Runner("with_lightning", uses_jax=False, is_rival=True),
    "keras": Runner("with_keras", uses_jax=True, is_rival=True, is_plain_xla=True),
    "flax": Runner("bare_flax", uses_jax=True, is_plain_xla=True),
    "torch": Runner("bare_torch", uses_jax=False),
}
