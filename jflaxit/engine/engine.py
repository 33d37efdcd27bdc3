"""What a trainer calls: phases, loops of steps, and the operations that hooks use."""

import operator
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jflaxit.checks import checked_count
from jflaxit.devices import Placement
from jflaxit.distributed import Team
from jflaxit.engine.batches import Batch
from jflaxit.engine.compiler import Compiler, Runner
from jflaxit.engine.lowering import Lowering
from jflaxit.engine.phase import Phase
from jflaxit.engine.records import Emitted, Tag, checked_metrics
from jflaxit.engine.step import Step
from jflaxit.engine.trace import Task
from jflaxit.engine.watch import Watched
from jflaxit.errors import ConfigError
from jflaxit.optimizer import Optimizer
from jflaxit.scope import activate, active_scope

_STREAMS = ("idle", "training", "evaluation")
# The tick of what evaluation does outside its batches, such as previews: the same every epoch.
_NO_BATCH = 0
# A slow loader must not hold up Ctrl-C, saves and the progress bar. How steps are grouped changes no bits.
_SECONDS_TO_GATHER = 0.1
# Where no step runs meanwhile, a call takes only the batches that are ready, and workers read on during it.
_SECONDS_TO_GATHER_IDLY = 0.005

Sink = Callable[[Emitted], None]


class Engine:
    def __init__(self, host: Watched, choose_devices: Callable[[], list[Any]]) -> None:
        self._host, self._choose_devices = host, choose_devices
        self.compiler = Compiler(host, Placement(choose_devices()))
        self._idle: Phase | None = None
        self._runner: Runner | None = None
        self._stepping = False

    @property
    def devices(self) -> list[Any]:
        return self.compiler.placement.devices if active_scope() else self._choose_devices()

    @property
    def placement(self) -> Placement:
        host = self._host
        self.compiler.configure(self.devices, host.shard_weights, Lowering(host.fast_cpu, host.precision))
        return self.compiler.placement

    @property
    def team(self) -> Team:
        """As of the phase under way."""
        return self.compiler.placement.team

    @property
    def recompiled_for(self) -> list[str]:
        """For the latest compilations that a changed value has caused, its path."""
        return list(self.compiler.causes)

    @property
    def read_in_training(self) -> set[str]:
        """The names of the trainer's attributes that its compiled training steps have read."""
        return self.compiler.read_in_training

    def state_dict(self) -> dict[str, Any]:
        """Which numbers are compiled in and which are passed. That changes the last bits of a result."""
        history = self.compiler.history
        return {"last_seen": dict(history.last_seen), "changing": sorted(history.changing)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        history = self.compiler.history
        history.last_seen, history.changing = state["last_seen"], set(state["changing"])

    def _phase(self, name: str, sink: Sink) -> Phase:
        # The odd factor mixes the phase in while keeping every seed distinct; the offset makes it an int32.
        stream = (self._host.seed + _STREAMS.index(name) * 0x9E3779B9) % 2**32 - 2**31
        return Phase(self.compiler, self._host.jit, stream, name == "training", sink)

    @contextmanager
    def phase(self, training: bool, sink: Sink) -> Iterator[None]:
        """Inside, model calls and iterations from plain Python work, and their records go to `sink`."""
        if self.placement.team.size > 1 and not self._host.jit:
            raise ConfigError("jit=False is for one process. Debug there, or leave it out.")
        phase = self._phase("training" if training else "evaluation", sink)
        phase.tick = None if training else _NO_BATCH
        try:
            with activate(phase):
                yield
        finally:
            phase.end_steps()

    @property
    def _scope(self) -> Phase | Step:
        if scope := active_scope():
            return scope  # type: ignore[return-value]
        self._idle = self._idle or self._phase("idle", lambda emitted: None)
        return self._idle

    @property
    def is_training(self) -> bool:
        scope = active_scope()
        return scope is not None and scope.training

    @property
    def is_in_step(self) -> bool:
        return self._stepping or self._scope.traced

    def next_key(self) -> jax.Array:
        return self._scope.next_key()

    def iterate(self, opt: Optimizer, hook: Callable[[], Any], tag: str, every: int) -> None:
        if self._scope.is_due(checked_count("every", operator.index(every))):
            self._scope.iterate(opt, hook, tag)

    def report(self, hook_name: str, var_dic: Any) -> None:
        """Record the metrics that an evaluation hook has returned."""
        self.emit(Tag("metrics", hook_name), checked_metrics(hook_name, var_dic))

    def emit(self, tag: Tag, values: dict[str, Any]) -> None:
        self._scope.emit(tag, values)

    def check(self, holds: jax.Array, values: jax.Array, message: str) -> None:
        """Have the run fail unless `holds` is true throughout. `{}` in the message is an offending value."""
        offender = values.ravel()[holds.ravel().argmin()]
        self.emit(Tag("check", message), {"holds": holds.all(), "value": offender})

    def step(self, function: Callable[[Any], None], batch: Any) -> None:
        """Run `function` on one batch, as one step."""
        self._one_step(function, Batch(batch).detach())

    def _one_step(self, function: Callable[[Any], None], batch: Batch) -> None:
        phase = self._scope
        assert isinstance(phase, Phase)
        phase.samples, self._stepping = batch.samples, True
        try:
            if phase.jit:
                phase.run_compiled(_task(function), batch)
            else:
                placement = self.compiler.placement
                function(batch.rebuild([placement.put(a, placement.of_batch(a)) for a in batch.arrays]))
        finally:
            phase.samples, self._stepping = None, False

    def run(
        self,
        function: Callable[[Any], None],
        batches: Iterable[Any],
        between: Callable[[], int | None] = lambda: None,
    ) -> int:
        """Run a step for each batch, and return their number.

        `between` is called whenever some steps have been started. It may change rates and call `settle`,
        and it returns how many steps at most may pass until it is called again.
        """
        phase = self._scope
        assert isinstance(phase, Phase)
        runner = self._runner = Runner(self.compiler, _task(function), phase.training, may_loop=True)
        source = iter(batches)
        upcoming, done, limit = map(Batch, source), 0, between()
        try:
            batch = next(upcoming, None)
            while batch is not None:
                group, batch = [batch], None
                if not phase.jit:
                    self._advance(phase, done, 1)
                    self._one_step(function, group[0].detach())
                else:
                    program = runner.program_for(group[0], self._host.step + phase.training)
                    room = min(program.capacity, limit or program.capacity)
                    patience = _SECONDS_TO_GATHER_IDLY if program.runs_at_once else _SECONDS_TO_GATHER
                    deadline = time.monotonic() + patience
                    while len(group) < room and time.monotonic() < deadline:
                        batch = next(upcoming, None)
                        if batch is None or batch.signature != group[0].signature:
                            break
                        group.append(batch)
                        batch = None
                    first = phase.clock._replace(
                        tick=(self._host.step if phase.training else done) + 1, drawn=0
                    )
                    emitted, _ = runner.run(program, first, group)
                    self._advance(phase, done, len(group))
                    phase.count_draws(program.trace.draws)
                    phase.sink(emitted)
                done += len(group)
                limit = between()
                batch = batch or next(upcoming, None)
        finally:
            runner.settle()
            phase.end_steps()
            self._runner = None
            phase.tick = None if phase.training else _NO_BATCH
            getattr(source, "close", lambda: None)()
        return done

    def _advance(self, phase: Phase, done: int, steps: int) -> None:
        if phase.training:
            self._host.step += steps
        else:
            phase.tick = done + steps

    def settle(self) -> None:
        """Bring the trainer's attributes and modules up to date in the middle of `run`."""
        if self._runner is not None:
            self._runner.settle()


def _task(function: Callable[[Any], None]) -> Task:
    def step(batch: Any) -> None:
        function(batch)

    return Task(getattr(function, "__func__", function).__code__, step, (function,))
