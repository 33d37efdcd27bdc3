"""The trainer as it is now: traced with its present values built in, or remembered to be put back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jflaxit.engine.step import Clock, Step
from jflaxit.engine.survey import Survey
from jflaxit.engine.values import History
from jflaxit.engine.watch import Watch, Watched, watching
from jflaxit.errors import HookError
from jflaxit.language import is_dict
from jflaxit.scope import activate


def trace_frozen(host: Watched, function: Callable, arrays: Sequence[Any]) -> tuple[core.Jaxpr, Any]:
    """The trace of an evaluation step, whose constants hold the weights, and the shapes of its results.

    Its last input is an integer that chooses the random keys.
    """
    survey = Survey(host, History(), None)

    def step(*traced: jax.Array) -> Any:
        scope = Step(Clock(0, traced[-1], 0), False, 0, partial(survey.visit, "model"))
        with activate(scope), watching(Watch(host, survey, lambda name: None)):
            return function(*traced[:-1])

    try:
        return jax.make_jaxpr(step, return_shape=True)(*arrays, np.int32(0))
    finally:
        survey.restore()


@contextmanager
def restored_afterwards(host: Watched) -> Iterator[None]:
    """Undo what is done meanwhile to the containers and objects that the trainer's attributes lead to."""
    inherited = (item for cls in type(host).__mro__ for item in vars(cls).items())
    shared = (name for name, value in inherited if isinstance(value, list) or is_dict(value))
    with ExitStack() as undo:
        for name in {*vars(host), *(name for name in shared if name[:2] != "__")}:
            survey = Survey(host, History(), None)
            with suppress(HookError):
                survey.add_attribute(name)
            undo.callback(survey.restore)
        yield
