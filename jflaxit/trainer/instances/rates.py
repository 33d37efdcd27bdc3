"""The learning rates of the recipes."""

import optax


def learning_on(schedule: optax.Schedule, peak: float, steps: int) -> optax.Schedule:
    """`schedule` for `steps`. Then a tenth of `peak`, so that a run given more epochs learns on."""
    return optax.join_schedules([schedule, optax.constant_schedule(peak / 10)], [steps])


def falling_rate(peak: float, steps: int) -> optax.Schedule:
    """Straight down to zero."""
    return learning_on(optax.linear_schedule(peak, 0, max(steps, 1)), peak, steps)
