"""The learning rate of the generative recipes."""

import optax


def falling_rate(peak: float, steps: int) -> optax.Schedule:
    """Straight down to zero in `steps`. Then a tenth of `peak`, so that a run given more epochs learns on."""
    fall = optax.linear_schedule(peak, 0, max(steps, 1))
    return optax.join_schedules([fall, optax.constant_schedule(peak / 10)], [steps])
