"""The inside of one step: model calls, random keys, optimizer iterations and records."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jflaxit.engine.gradient import Gradient, request_gradient
from jflaxit.engine.layer_settings import LayerSettings
from jflaxit.engine.reassigned import refuse_parameters_set_from_input
from jflaxit.engine.records import Tag, call_loss_hook, name_of
from jflaxit.errors import HookError
from jflaxit.model import Model
from jflaxit.model.binding import Copy
from jflaxit.optimizer import Optimizer
from jflaxit.scope import Cell


class Clock(NamedTuple):
    """All that randomness derives from, so that batching of steps, validation and resume cannot change it."""

    #: The seed and the phase.
    stream: Any
    #: The training step or, in validation, the number of the batch.
    tick: Any
    #: How many keys this tick has given out.
    drawn: Any


@jax.jit
def key_at(clock: Clock) -> jax.Array:
    words = jnp.stack([clock.stream, clock.tick]).astype(jnp.uint32)
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), clock.drawn)


class Step:
    """The scope of hooks while they are traced, whether for compilation or for a gradient."""

    traced = True

    def __init__(
        self, clock: Clock, training: bool, number: int, on_part: Callable[[Model | Optimizer], None]
    ) -> None:
        self.training = training
        self.records: list[tuple[Tag, dict[str, Any]]] = []
        self.draws = 0
        self._draws_aside, self._is_in_loss_hook = 0, False
        #: For each `every` that was asked about, whether it was due. The trace holds only where they agree.
        self.conditions: dict[int, bool] = {}
        self._clock, self._number, self._on_part = clock, number, on_part
        #: For each model called, the variables that the last call left for hooks to read.
        self.left_on: dict[Model, dict[Any, Any]] = {}
        self._called_inside: dict[Model, None] = {}
        #: Each parameter before the step's edits to it, which are part of the way to the loss.
        self._unedited: dict[Cell, Any] = {}
        #: For each parameter that the step has updated: the latest optimizer, and the earlier values.
        self._updated: dict[Cell, tuple[Optimizer, list[Any]]] = {}
        self._loans: list[tuple[Model, Copy]] = []
        self._settings: dict[Model, LayerSettings] = defaultdict(LayerSettings)
        self._evaluated: list[Model] = []
        self._level = core.get_opaque_trace_state()

    def next_key(self) -> jax.Array:
        self.draws += 1
        return key_at(self._clock._replace(drawn=self._clock.drawn + (self.draws - 1)))

    def _key_aside(self) -> jax.Array:
        """For `net.module` outside a loss hook. Uncompiled, that draws none, so it must shift no other."""
        self._draws_aside += 1
        return key_at(self._clock._replace(drawn=-(self._clock.drawn + self._draws_aside)))

    def is_due(self, every: int) -> bool:
        return every == 1 or self.conditions.setdefault(every, self._number % every == 0)

    def emit(self, tag: Tag, values: dict[str, Any]) -> None:
        self.records.append((tag, values))

    def set_mode(self, model: Model, training: bool) -> None:
        self._settings[model].set_mode(training)

    @contextmanager
    def evaluating(self, model: Model) -> Iterator[None]:
        """Calls meanwhile are in eval mode, on the moving averages, and change nothing."""
        self._evaluated.append(model)
        try:
            with self._settings[model].evaluating():
                yield
        finally:
            self._evaluated.pop()

    def _copy(self, model: Model, is_call: bool) -> Copy:
        self._on_part(model)
        self.take_back_loans()
        values = model.values()
        if model in self._evaluated:
            values = jax.lax.stop_gradient(model.averaged_values() if is_call else values)
        draw = self.next_key if is_call or self._is_in_loss_hook else self._key_aside
        copy = model.copy(values, draw() if model.binding.layout.is_random else None)
        self._settings[model].apply(copy.module)
        return copy

    @property
    def is_outermost(self) -> bool:
        """False under a hook's own grad, vmap or scan, whose values cannot leave that transformation."""
        return core.get_opaque_trace_state() == self._level

    def _may_change(self, model: Model) -> bool:
        # What changes in evaluation is undone when that ends.
        return self.is_outermost and (self.training or model.is_evaluating)

    def call(self, model: Model, method: str, args: tuple, kwargs: dict) -> Any:
        copy = self._copy(model, is_call=True)
        output = copy.call(method, args, kwargs)
        changes = copy.changes(parameters=False)
        if copy.reassigned and self.training:
            refuse_parameters_set_from_input(model, method, args, kwargs)
        if self._may_change(model):
            model.binding.commit({} if model in self._evaluated else changes)
            self.left_on[model] = copy.sown
        elif self.training and (changes or copy.has_drawn):
            self._called_inside[model] = None
        return output

    def lend(self, model: Model) -> Any:
        copy = self._copy(model, is_call=False)
        copy.show(self.left_on.get(model, {}))
        if self._may_change(model):
            self._loans.append((model, copy))
            self._settings[model].watch(copy.module)
        return copy.module

    def take_back_loans(self) -> None:
        """Keep what the hooks have changed through `net.module`, such as clipped weights."""
        for model, copy in self._loans if self.is_outermost else ():
            if changes := copy.changes(parameters=not model.is_evaluating):
                cells = list(model.binding.cells.values())
                before = {cells[index]: cells[index].value for index in changes}
                self._unedited = before | self._unedited
                model.binding.commit(changes)
                for cell in filter(self._updated.__contains__, before):
                    self._updated[cell][0].amend_average(cell, before[cell])

    def finish(self) -> None:
        self.draws += self._draws_aside
        self.take_back_loans()
        for model in self._called_inside.keys() - self.left_on.keys():
            raise HookError(
                f"{model.name} is called only under jax.checkpoint, jit, scan, vmap or grad, where its "
                "statistics would never be updated and a loop would reuse one dropout mask. Use Flax's "
                "version on the module instead, such as nnx.remat(function)(self.net.module, x)."
            )

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Let state change inside the transformation that is now active, whose caller will carry it out."""
        outer, self._level = self._level, core.get_opaque_trace_state()
        try:
            yield
            self.take_back_loans()
        finally:
            self._level, self._loans = outer, []

    def iterate(self, opt: Optimizer, hook: Callable[[], Any], tag: str) -> None:
        if not self.training or not self.is_outermost:
            raise HookError(
                "_train_iteration belongs in train_step or train_epoch, not in validation, in another loss "
                "hook or inside a JAX transformation."
            )
        self._on_part(opt)
        self.take_back_loans()
        self._is_in_loss_hook = True
        loss, metrics, gradient = self._differentiate(opt, hook)
        self._is_in_loss_hook = False
        self.emit(Tag("update", tag, opt), {"loss": loss.astype(jnp.float32), "lr": jnp.float32(opt.lr)})
        self.emit(Tag("metrics", tag), metrics)
        for cell in (member.cell for member in opt.params.members):
            self._updated[cell] = opt, [*self._outdated(cell), self._unedited.pop(cell, cell.value)]
        opt.update(*gradient)

    def _outdated(self, cell: Cell) -> list[Any]:
        return self._updated[cell][1] if cell in self._updated else []

    def _differentiate(self, opt: Optimizer, hook: Callable[[], Any]) -> tuple[jax.Array, dict, Gradient]:
        params = [self._unedited.get(member.cell, member.cell.value) for member in opt.params.members]
        loss, metrics = call_loss_hook(hook)
        self.take_back_loans()
        outdated = [value for member in opt.params.members for value in self._outdated(member.cell)]
        return loss, metrics, request_gradient(loss, params, outdated, name_of(hook))
