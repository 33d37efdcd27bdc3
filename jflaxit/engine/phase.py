"""The scope between steps: an epoch's plain Python, which may call models and optimizers itself."""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jflaxit.engine.averaging import StepEdits
from jflaxit.engine.batches import Batch
from jflaxit.engine.compiler import Compiler, Runner
from jflaxit.engine.eager import EagerStep
from jflaxit.engine.pairing import paired
from jflaxit.engine.program import place_cells
from jflaxit.engine.records import Emitted, Tag
from jflaxit.engine.step import Clock, Step, key_at
from jflaxit.engine.survey import Survey
from jflaxit.engine.tape import Call, Tape, existing_arrays, output_arrays
from jflaxit.engine.trace import Task
from jflaxit.engine.values import Leaf
from jflaxit.engine.watch import watching
from jflaxit.errors import HookError
from jflaxit.model import Model
from jflaxit.optimizer import Optimizer
from jflaxit.scope import activate, active_scope


class Phase:
    traced = False

    def __init__(
        self, compiler: Compiler, jit: bool, stream: int, training: bool, sink: Callable[[Emitted], None]
    ) -> None:
        self.compiler, self.jit, self.training, self.sink = compiler, jit, training, sink
        #: The number of the validation batch under way. None follows the trainer's step.
        self.tick: int | None = None
        #: The samples in the batch under way, where the engine knows the batch.
        self.samples: int | None = None
        self._clock = Clock(stream, -1, 0)
        self._tape, self._edits = Tape(), StepEdits(int(compiler.host.step))
        #: The models that the latest compiled or direct run has called.
        self._called: list[Model] = []
        self._sown: dict[Model, dict[Any, Any]] = {}
        self._level = core.get_opaque_trace_state()

    @property
    def clock(self) -> Clock:
        tick = int(self.compiler.host.step) if self.tick is None else self.tick
        if tick != self._clock.tick:
            self._clock = Clock(self._clock.stream, tick, 0)
        return self._clock

    def count_draws(self, draws: int) -> None:
        clock = self.clock
        self._clock = clock._replace(drawn=clock.drawn + draws)

    def next_key(self) -> jax.Array:
        key = key_at(self.clock)
        self.count_draws(1)
        return key

    def is_due(self, every: int) -> bool:
        return self.compiler.host.step % every == 0

    def emit(self, tag: Tag, values: dict[str, Any]) -> None:
        self._send([(tag, values)])

    def _send(self, records: list[tuple[Tag, dict[str, Any]]]) -> None:
        for tag, _ in records:
            if tag.kind == "update":
                self._edits.note_update(tag.source, self.clock.tick)
        if records:
            self.sink(Emitted(self.clock.tick, 1, self.samples or self._tape.samples, records))

    def end_steps(self) -> None:
        """What follows is no part of the latest step."""
        self._edits.end(int(self.compiler.host.step))

    def run_compiled(self, task: Task, batch: Batch) -> Any:
        runner = Runner(self.compiler, task, self.training)
        try:
            program = runner.program_for(batch, self.compiler.host.step)
            emitted, result = runner.run(program, self.clock, [batch])
        finally:
            runner.settle()
        self._called = program.trace.called
        self.count_draws(program.trace.draws)
        self._send(emitted.records)
        return result

    def _run_directly(self, step: Step, function: Callable[[], Any]) -> Any:
        with activate(step):
            result = function()
            step.finish()
        self._called = list(step.left_on)
        self.count_draws(step.draws)
        self._send(step.records)
        return result

    def _note_use(self, model: Model) -> None:
        if self.training and not model.is_evaluating:
            self._tape.note_use(model, self.clock.tick)

    def lend(self, model: Model) -> Any:
        module = model.binding.synced_module()
        self._note_use(model)
        if self.training:
            self._edits.expect(model, self.clock.tick)
        if model.is_evaluating and self._sown.get(model):
            copy = model.copy(model.values(), key=None)
            copy.show(self._sown[model])
            return copy.module
        return module

    def call(self, model: Model, method: str, args: tuple, kwargs: dict) -> Any:
        model.binding.pull()
        if core.get_opaque_trace_state() != self._level:
            # Under the user's own transformation, which keeps no layer state.
            if model.note_capture() and self.training:
                raise HookError(
                    f"{model.name} is called under jit or scan in a training loop, which would keep its "
                    "present weights for ever. Call it directly: that is compiled already."
                )
            if model.training:
                self._note_use(model)  # What comes of it, such as a gradient penalty, cannot be replayed.
            key = self.next_key() if model.binding.layout.is_random else None
            return model.copy(model.values(), key).call(method, args, kwargs)
        place_cells(model.binding.cells.values(), self.compiler.placement)
        arguments, clock = Batch((args, kwargs), is_data=False).detach(), self.clock
        values = {cell: cell.share() for cell in model.binding.cells.values()}
        self._note_use(model)

        def forward(given: tuple[tuple, dict]) -> Any:
            step: Any = active_scope()
            return step.call(model, method, *given), step.left_on.get(model, {})

        if self.jit:
            output, sown = self.run_compiled(Task((model, method), forward, (model,)), arguments)
        else:
            step = Step(clock, self.training, clock.tick, lambda part: None)
            output, sown = self._run_directly(
                step, lambda: forward(arguments.rebuild(map(jax.numpy.asarray, arguments.arrays)))
            )
            model.binding.push()
        self._sown[model] = sown
        if self.training and not model.is_evaluating:
            outputs = list(map(weakref.ref, output_arrays(output)))
            clock = Clock(*map(np.int32, clock))
            self._tape.record(
                Call(model, model.binding.layout, method, arguments, values, clock, outputs, bool(sown))
            )
        return output

    def iterate(self, opt: Optimizer, hook: Callable[[], Any], tag: str) -> None:
        older, trained = existing_arrays(), opt.params.models
        for model in trained:
            model.binding.pull()
        self._iterate(opt, hook, tag)
        # What this hook has made from another network carries no gradient into that network's hook.
        for model in self._called:
            if model not in trained:
                self._tape.note_use(model, self.clock.tick, older)

    def _iterate(self, opt: Optimizer, hook: Callable[[], Any], tag: str) -> None:
        replay = self._tape.replay_for(opt)
        if not self.jit:
            step = EagerStep(self.compiler.host, self.clock, self.training, replay)
            self._run_directly(step, lambda: step.iterate(opt, hook, tag))
            for part in step.survey.parts:
                if isinstance(part, Model):
                    part.binding.push()
            return

        def connect(inputs: Any, survey: Survey, step: Step) -> None:
            replay.connect(survey.leaves, replay.run(inputs, step))
            with watching(None):
                held = vars(self.compiler.host)
            if held.keys() >= {"output", "ground_truth"}:
                held["output"], held["ground_truth"] = paired(held["output"], held["ground_truth"])

        def describe(leaves: list[Leaf]) -> Any:
            return replay.token, [replay.link(leaf.path, leaf.value) for leaf in leaves]

        def iteration(_: Any) -> None:
            active_scope().iterate(opt, hook, tag)  # type: ignore[union-attr]

        task = Task((opt, tag), iteration, (hook, opt, *replay.models), connect, describe)
        self.run_compiled(task, Batch(replay.inputs))
