"""Runs a step's Python once with abstract values, and gives it back as a pure function."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
from flax.errors import TraceContextError
from jax.extend import core

from jflaxit.engine.batches import Batch
from jflaxit.engine.effects import Assignment, Effects, Restart
from jflaxit.engine.gradient import evaluate
from jflaxit.engine.jaxprs import fingerprint, growth_of
from jflaxit.engine.pairing import check_pairs
from jflaxit.engine.records import Tag
from jflaxit.engine.step import Clock, Step
from jflaxit.engine.survey import Survey
from jflaxit.engine.values import History, Leaf
from jflaxit.engine.watch import Watch, Watched, watching
from jflaxit.errors import HookError, JflaxitError
from jflaxit.scope import Cell, activate

TRACER_ERRORS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
# How large an integer other than the step is expected to get.
_HEADROOM = 100_000
# A new value keeps JAX from answering a hook's own jit or checkpoint with what it saw in an earlier trace.
_FRESH, _passes = jax.make_user_context(0), itertools.count(1)


@dataclass
class Task:
    """A function of a batch, to be compiled."""

    #: Tasks with one key share their compiled programs.
    key: Hashable
    function: Callable[[Any], Any]
    #: What leads to all that the function reads besides the trainer.
    roots: tuple
    #: Called with the batch and the survey before the function; its changes are not the step's.
    prepare: Callable[[Any, Survey, Step], None] | None = None
    #: From the surveyed leaves, whatever else the trace depends on.
    describe: Callable[[list[Leaf]], Any] = lambda leaves: None


@dataclass
class Job:
    """What the traces of one task have shown so far."""

    host: Watched
    history: History
    training: bool
    is_for_cpu: bool
    #: The trainer's attributes that it reads, in the order found. Earlier surveys are prefixes of later ones.
    reads: list[Any] = field(default_factory=list)
    #: Paths of changing values that it needs as Python values, as in `if self.current_epoch > 2`.
    constant: set[str] = field(default_factory=set)
    #: How many steps in a row have each needed a trace of their own.
    retraces: int = 0

    def survey(self, roots: tuple) -> Survey:
        survey = Survey(self.host, self.history, self.constant)
        survey.visit("step", roots)
        for read in self.reads:
            if isinstance(read, str):
                survey.add_attribute(read)
            else:
                survey.visit("model", read)
        return survey


@dataclass
class Trace:
    """`jaxpr` maps (cells, arguments, clock, batch) to (written cells, assigned arrays, records, result)."""

    jaxpr: core.Jaxpr
    inputs: Any
    outputs: Any
    #: The survey that it holds for: its tokens, and the number of its leaves.
    tokens: list[Any]
    leaves: int
    cells: list[Cell]
    written: list[int]
    assignments: list[Assignment]
    record_keys: list[tuple[Tag, list[str]]]
    conditions: dict[int, bool]
    draws: int
    #: The models that the step calls.
    called: list[Any]
    #: The highest step at which the hooks' integer arithmetic on `self.step` still fits in 32 bits.
    last_step: float = math.inf


def trace(job: Job, task: Task, batch: Batch, number: int) -> Trace:
    """Trace with changing values as arguments where the hooks allow that, and as constants elsewhere."""
    surveys: list[Survey] = []

    def attempt(constant: set[str]) -> Trace:
        job.constant = constant
        while True:
            surveys.append(job.survey(task.roots))
            try:
                return _Tracing(job, surveys[-1], task, batch, number).run()
            except Restart:
                continue

    def candidates(numbers_only: bool = False) -> set[str]:
        leaves = (
            leaf for leaf in surveys[-1].arguments if not numbers_only or not hasattr(leaf.value, "shape")
        )
        return {leaf.path for leaf in leaves} - ({"self.step"} if job.training else set())

    def concessions(start: set[str]) -> Iterator[tuple[set[str], bool]]:
        """Sets of constants to try, the smallest first, and whether its error is the one to show."""
        yield start, True
        numbers, everything = candidates(numbers_only=True), candidates()
        yield from ((start | {path}, False) for path in sorted(everything - numbers))
        yield from ((start | {path}, False) for path in sorted(numbers) if len(numbers) > 1)
        while numbers - start:
            start = start | numbers
            yield start, True
            numbers = candidates(numbers_only=True)
        if everything - start:
            yield start | everything, False

    original, shown = job.constant, None
    for constant, is_telling in concessions(original):
        try:
            return attempt(constant)
        except JflaxitError:
            job.constant = original
            raise
        except Exception as error:
            shown = error if is_telling else shown
    job.constant = original
    assert shown is not None
    with explained():
        raise shown


@contextmanager
def explained() -> Iterator[None]:
    """Restate JAX's complaints about traced values in a trainer's terms."""
    try:
        yield
    except TRACER_ERRORS as error:
        raise HookError(
            "A hook needs an array or self.step as a Python or NumPy value (float(), .item(), if, np.*, a "
            "boolean mask; the line is shown above), but inside a step these are symbolic. Use "
            "jax.numpy (jnp.minimum for min, jnp.where for a condition) and every= for a periodic update; "
            "put the array itself in var_dic; print with jax.debug.print."
        ) from error
    except TraceContextError as error:
        raise HookError(
            "A hook changes a Flax module or nnx.Rngs that is not inside a Model. Wrap the module, "
            "self.name = Model(module), and draw keys with self.rng(). In place of nnx.metrics, return the "
            "numbers in var_dic, which are averaged."
        ) from error
    except ValueError as error:
        # Flax has no class for this error, and its advice, nnx.data, is no remedy in a step.
        if not (found := re.search(r"to static attribute '(\w+)'", str(error))):
            raise
        raise HookError(
            f"A layer's plain attribute {found[1]!r} is set to an array or from self.step. Create it as "
            f"nnx.Variable(jnp.float32(...)), and set it with layer.{found[1]}[...] = value."
        ) from error


def _check_integer(path: str, largest: float) -> float:
    """Python's integers never wrap or round a power to zero. Returns by what factor these may still grow."""
    if largest >= 2**31:
        # Not a HookError: the engine answers this by tracing again with the number as a constant.
        raise OverflowError(f"A hook's power or product of {path} needs more than 32 bits. Use 1.0 * {path}.")
    return (2**31 - 1) / max(largest, 1)


class _Tracing:
    def __init__(self, job: Job, survey: Survey, task: Task, batch: Batch, number: int) -> None:
        self._job, self._survey, self._task = job, survey, task
        self._batch, self._number = batch, number
        self._cells, self._arguments = list(survey.cells), survey.arguments
        self._found: dict[str, Any] = {}

    def run(self) -> Trace:
        inputs = (
            [cell.value for cell in self._cells],
            [leaf.value for leaf in self._arguments],
            jax.ShapeDtypeStruct((len(Clock._fields),), "int32"),
            self._batch.arrays,
        )
        inputs = jax.eval_shape(lambda *tree: tree, *inputs)
        jaxpr, outputs = jax.make_jaxpr(self._pure, return_shape=True)(*inputs)
        survey = self._survey
        return Trace(jaxpr, inputs, outputs, survey.tokens, len(survey.leaves), self._cells, **self._found)

    def _pure(self, values: list, arguments: list, clock: jax.Array, arrays: list) -> Any:
        ticking = Clock(*clock)
        stand_ins = [
            (leaf, ticking.tick if leaf.path == "self.step" and self._job.training else argument)
            for leaf, argument in zip(self._arguments, arguments, strict=True)
        ]

        def forward() -> Any:
            with _FRESH(next(_passes)), self._standing_in(values, stand_ins) as watch:
                return self._step(watch, ticking, values, arrays)

        # Each make_jaxpr needs a function of its own, or JAX answers from its cache.
        first = jax.make_jaxpr(lambda: forward())()
        second, shapes = jax.make_jaxpr(lambda: forward(), return_shape=True)()
        if fingerprint(first) != fingerprint(second):
            raise HookError(
                "The step gave two different computations from the same inputs, so a hook or network uses "
                "something that changes by itself: np.random, random, the time, an iterator or a counter. "
                "Compiled, it would keep its first value. Draw with jax.random and self.rng(), count with "
                "self.step, and bring data in through the batch."
            )
        for leaf, stand_in in stand_ins:
            if isinstance(leaf.value, int) and not (leaf.path == "self.step" and self._job.training):
                _check_integer(leaf.path, growth_of(second, stand_in) * max(abs(leaf.value), _HEADROOM))
            elif leaf.path == "self.step":
                self._found["last_step"] = _check_integer(leaf.path, growth_of(second, stand_in))
        # Custom derivative rules run only now, and may read the trainer too.
        with self._standing_in(values, stand_ins):
            check_pairs(second)
            return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(second, self._job.is_for_cpu))

    @contextmanager
    def _standing_in(self, values: list, stand_ins: list[tuple[Leaf, Any]]) -> Iterator[Watch]:
        """Put tracers where the real values are, so that closures and bound methods see them too."""
        watch = Watch(self._job.host, self._survey, self._discovered)
        attributes = dict(watch.attributes)
        try:
            for cell, value in zip(self._cells, values, strict=True):
                cell.value = value
            for leaf, value in stand_ins:
                assert leaf.put is not None
                leaf.put(value)
            with watching(watch):
                yield watch
        finally:
            self._survey.restore()
            watch.attributes.clear()
            watch.attributes.update(attributes)

    def _discovered(self, name: str) -> None:
        if name in type(self._job.host)._outside_only:
            raise HookError(
                f"A hook uses self.{name}, which a compiled step would do only once. Return numbers in "
                "var_dic, and log anything else from an override of train_epoch or valid_epoch."
            )
        self._job.reads.append(name)
        self._restart_if_incomplete()

    def _meet(self, part: Any) -> None:
        if part not in self._survey.parts:
            self._job.reads.append(part)
            raise Restart

    def _restart_if_incomplete(self) -> None:
        if len(self._survey.cells) > len(self._cells) or len(self._survey.arguments) > len(self._arguments):
            raise Restart

    def _step(self, watch: Watch, clock: Clock, values: list, arrays: list) -> Any:
        step = Step(clock, self._job.training, self._number, self._meet)
        batch = self._batch.rebuild(arrays)
        if self._task.prepare:
            self._task.prepare(batch, self._survey, step)
        effects = Effects(watch, self._survey, self._job.history)
        with activate(step):
            result = self._task.function(batch)
            step.finish()
        with watching(None):
            effects.collect()
        written = [index for index, cell in enumerate(self._cells) if cell.value is not values[index]]
        self._found = {
            "written": written,
            "assignments": effects.assignments,
            "record_keys": [(tag, list(record)) for tag, record in step.records],
            "conditions": step.conditions,
            "draws": step.draws,
            "called": list(step.left_on),
        }
        records = [value for _, record in step.records for value in record.values()]
        return [self._cells[index].value for index in written], effects.arrays, records, result
