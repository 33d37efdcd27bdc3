"""Finds the compiled program for a function in the trainer's present state, or makes it, and runs it."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jflaxit.devices import Placement
from jflaxit.engine.batches import Batch
from jflaxit.engine.lowering import Lowering
from jflaxit.engine.program import Program, place_cells
from jflaxit.engine.records import Emitted
from jflaxit.engine.stacking import Stacker
from jflaxit.engine.step import Clock
from jflaxit.engine.survey import Survey
from jflaxit.engine.trace import Job, Task, trace
from jflaxit.engine.values import History
from jflaxit.engine.watch import Watched
from jflaxit.errors import HookError
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer

# Per function. Enough for batches padded to every length up to a few hundred.
_MAX_PROGRAMS = 512
_MAX_RETRACES_IN_A_ROW = 12


class Compiler:
    def __init__(self, host: Watched, placement: Placement) -> None:
        self.host, self.placement, self.lowering = host, placement, Lowering()
        self.history = History()
        #: For the latest compilations that a changed value has caused, its path.
        self.causes: deque[str] = deque(maxlen=100)
        self.read_in_training: set[str] = set()
        self._jobs: dict[Hashable, tuple[Job, deque[tuple[Any, Program]]]] = {}

    def configure(self, devices: list[Any], shard: bool, lowering: Lowering) -> None:
        """Programs that were compiled for other settings are dropped."""
        if lowering != self.lowering:
            self.lowering, self._jobs = lowering, {}
        if (devices, shard and len(devices) > 1) != (self.placement.devices, self.placement.shard):
            self.placement, self._jobs = Placement(devices, shard), {}

    def job(
        self, key: Hashable, training: bool, is_whole_step: bool
    ) -> tuple[Job, deque[tuple[Any, Program]]]:
        if (key, training) not in self._jobs:
            # A whole step nearly always reads these, and finding each out would take a trace of its own.
            kinds = (Model, Optimizer) if training else (Model,)
            reads = [k for k, value in vars(self.host).items() if is_whole_step and isinstance(value, kinds)]
            job = Job(self.host, self.history, training, self.lowering.is_for_cpu(self.placement), reads)
            self._jobs[key, training] = job, deque(maxlen=_MAX_PROGRAMS)
        return self._jobs[key, training]


class Runner:
    """Runs one function on one batch after another, while no other code changes the trainer.

    Python state is surveyed once, at the start. Until `settle`, results stay with the engine.
    """

    def __init__(self, compiler: Compiler, task: Task, training: bool, may_loop: bool = False) -> None:
        self._compiler, self._task, self._may_loop = compiler, task, may_loop
        self._job, self._programs = compiler.job((task.key, may_loop), training, may_loop)
        self._survey: Survey | None = None
        self._stacker = Stacker()
        self._arguments: list[Any] = []
        self._fitting: list[tuple[Any, Program]] = []
        self._unsettled: list[tuple[Program, list[Any]]] = []

    def _look(self) -> Survey:
        self.settle()
        survey = self._survey = self._job.survey(self._task.roots)
        placement = self._compiler.placement
        survey.cells = dict.fromkeys(survey.cells)  # Nothing is restored, so the old values may be freed.
        place_cells(survey.cells, placement)
        self._arguments = [self._as_argument(leaf.value) for leaf in survey.arguments]
        self._fitting = [
            (signature, program)
            for (signature, description), program in reversed(self._programs)
            if program.fits(survey.tokens)
            and description == self._task.describe(survey.leaves[: program.trace.leaves])
        ]
        return survey

    def _as_argument(self, value: Any) -> Any:
        """A call takes a number, or an array that it alone needs, faster than that could be placed first."""
        placement = self._compiler.placement
        if placement.team.size == 1 and type(value) in (int, float):
            return value
        if placement.team.size == 1 and type(value) is np.ndarray and not self._may_loop:
            return value.copy()  # A device may read it in place, after its owner has changed it.
        return placement.put(value, placement.whole)

    def program_for(self, batch: Batch, number: int) -> Program:
        if self._survey is None:
            self._look()
        for signature, program in self._fitting:
            if signature == batch.signature and program.is_for_step(number):
                self._job.retraces = 0
                return program
        self.settle()
        jax.effects_barrier()  # What an earlier step's callback changes must not pass for this trace's doing.
        traced = trace(self._job, self._task, batch, number)
        alike = [program for (signature, _), program in self._programs if signature == batch.signature]
        self._check_retraces(traced.assignments, bool(alike))
        lowering = self._compiler.lowering
        if not self._job.training:
            lowering = replace(lowering, precision="float32")  # As an exported predictor computes.
        program = Program(traced, self._compiler.placement, lowering, self._may_loop, alike[-8:])
        description = self._task.describe(self._job.survey(self._task.roots).leaves)
        self._programs.append(((batch.signature, description), program))
        survey = self._look()
        if self._job.training:
            self._compiler.read_in_training.update(survey.names)
        if alike and program.is_new and (cause := survey.difference(alike[-1].trace.tokens)):
            self._compiler.causes.append(cause)
        return program

    def _check_retraces(self, assignments: list, is_retrace: bool) -> None:
        carried = [assignment.path for assignment in assignments if assignment.is_read]
        self._job.retraces = self._job.retraces + 1 if carried and is_retrace else 0
        if self._job.retraces > _MAX_RETRACES_IN_A_ROW:
            raise HookError(
                f"Every step has to be traced anew, because it changes {', '.join(carried)} in size or in a "
                "way that Python code branches on. Keep a fixed shape and use jnp.where, or pass jit=False."
            )

    def run(self, program: Program, clock: Clock, batches: Sequence[Batch]) -> tuple[Emitted, Any]:
        assigned, emitted, result = program.run(self._arguments, clock, batches, self._stacker)
        self._unsettled = [*(each for each in self._unsettled if each[0] is not program), (program, assigned)]
        if program.is_stateful:
            self.settle()
            self._survey = None
        return emitted, result

    def settle(self) -> None:
        """Show the results so far on the trainer and in the user's modules."""
        if self._survey is None:
            return
        unsettled, self._unsettled = self._unsettled, []
        attributes = vars(self._compiler.host)
        for program, assigned in unsettled:
            arrays = iter(assigned)
            for assignment in program.trace.assignments:
                assignment.apply(attributes, self._survey, arrays)
        for part in self._survey.parts:
            if isinstance(part, Model):
                part.binding.push()
