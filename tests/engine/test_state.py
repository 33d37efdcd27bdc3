"""A compiled step never runs on stale Python values, and never has a side effect only once."""

import dataclasses
import functools
import random
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit.errors import HookError
from tests.helpers import (
    Classifier,
    Net,
    PlainLoop,
    assert_same,
    classifier,
    compilations,
    cross_entropy,
    read_csv,
    weights,
)

SCALE = 1.0


@dataclasses.dataclass(slots=True)
class Config:
    scale: float = 1.0


def reporting(read, base=Classifier):
    class Reports(base):
        shared = 1.0

        def compute_loss(self):
            return cross_entropy(self.output, self.labels), {"seen": read(self)}

    return Reports


def seen_by_epoch(trainer, change):
    trainer.nepochs = 0
    for value in (1.0, 2.0, 3.0):
        change(trainer, value)
        trainer.nepochs += 1
        trainer.train()
    return trainer.history["Train"]["seen"]


CLOSED = {"scale": 1.0}
WAYS = {
    "attribute": (lambda t: t.scale, lambda t, v: setattr(t, "scale", v)),
    "class attribute": (lambda t: t.shared, lambda t, v: setattr(type(t), "shared", v)),
    "dict entry": (lambda t: t.table["scale"], lambda t, v: t.table.update(scale=v)),
    "slot of a config": (lambda t: t.config.scale, lambda t, v: setattr(t.config, "scale", v)),
    "NumPy array in place": (lambda t: t.array[0], lambda t, v: t.array.fill(v)),
    "JAX array": (lambda t: t.scale, lambda t, v: setattr(t, "scale", jnp.float32(v))),
    "text": (lambda t: float(t.scale), lambda t, v: setattr(t, "scale", str(v))),
    "a Python branch": (
        lambda t: 1 if t.scale < 2 else 2 if t.scale < 3 else 3,
        lambda t, v: setattr(t, "scale", v),
    ),
    "a stored lambda": (lambda t: t.get(), lambda t, v: setattr(t, "get", lambda: v)),
    "global": (lambda t: SCALE, lambda t, v: globals().update(SCALE=v)),
    "global dict": (lambda t: CLOSED["scale"], lambda t, v: CLOSED.update(scale=v)),
    "dataset attribute": (lambda t: t.datasets.scale, lambda t, v: setattr(t.datasets, "scale", v)),
    "module attribute": (lambda t: t.net.module.scale, lambda t, v: setattr(t.net.module, "scale", v)),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_value_changed_between_epochs_reaches_the_next_step(tmp_path, way):
    read, change = WAYS[way]
    trainer = classifier(tmp_path, reporting(read))
    trainer.table, trainer.config, trainer.array = {}, Config(), np.zeros(2)
    assert seen_by_epoch(trainer, change) == [1, 2, 3]


def test_a_float_that_keeps_changing_is_compiled_for_only_once_more(tmp_path):
    trainer = classifier(tmp_path, reporting(lambda t: t.scale))
    seen_by_epoch(trainer, lambda t, v: setattr(t, "scale", v))
    trainer.scale, trainer.nepochs = 7.0, 4
    with compilations() as compiled:
        trainer.train()
    assert compiled == [] and trainer.history["Train"]["seen"][-1] == 7


def test_a_branch_on_the_epoch_compiles_once_for_each_side(tmp_path):
    trainer = classifier(tmp_path, reporting(lambda t: 1.0 if t.current_epoch > 2 else 0.0), epochs=5)
    with compilations() as compiled:
        history = trainer.train()
    assert history["Train"]["seen"] == [0, 0, 1, 1, 1]
    assert len([name for name in compiled if "step" in name]) == 2


def test_a_value_read_by_a_custom_backward_rule_is_not_stale(tmp_path):
    class Reversed(Classifier):
        def compute_loss(self):
            @jax.custom_vjp
            def scaled(x):
                return x

            scaled.defvjp(lambda x: (x, None), lambda _, grad: (self.scale * grad,))
            return cross_entropy(scaled(self.output), self.labels), {}

    trainer = classifier(tmp_path, Reversed, epochs=1)
    trainer.scale = 1.0
    trainer.train()
    before = np.array(trainer.net.module.head.kernel[...])
    trainer.scale, trainer.nepochs = 0.0, 2
    trainer.train()
    np.testing.assert_array_equal(trainer.net.module.head.kernel[...], before)


def test_weights_edited_between_epochs_are_trained_on(tmp_path):
    trainer = classifier(tmp_path, reporting(lambda t: t.output.mean()), epochs=1, opt={"lr": 0})
    trainer.train()
    trainer.net.module.head.kernel[...] = jnp.zeros((8, 3))
    trainer.net.module.head.bias = nnx.Param(jnp.full(3, 5.0))
    trainer.nepochs = 2
    assert trainer.train()["Train"]["seen"][1] == 5


@pytest.mark.parametrize(("base", "jit"), [(Classifier, True), (Classifier, False), (PlainLoop, True)])
def test_assignments_in_a_hook_happen_at_every_step(tmp_path, base, jit):
    class Counts(base):
        def compute_loss(self):
            loss = cross_entropy(self.output, self.labels)
            self.count += 1
            self.meter.total = self.meter.total + loss
            self.last = {"loss": loss}
            return loss, {"CEP": loss, "count": self.count}

    trainer = classifier(tmp_path, Counts, jit=jit)
    trainer.count, trainer.meter = 0, types.SimpleNamespace(total=0.0)
    trainer.train()
    log = read_csv(tmp_path / "Train.csv")
    assert trainer.count == 6 and type(trainer.count) is int and list(log["count"]) == [1, 2, 3, 4, 5, 6]
    assert float(trainer.meter.total) == pytest.approx(log["CEP"].sum(), rel=1e-5)
    assert float(trainer.last["loss"]) == pytest.approx(log["CEP"][-1])
    assert not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(vars(trainer)))


OUTSIDE = []
EFFECTS = {
    "append": (lambda t: t.items.append(t.output) or 0, r"self\.items in place.*var_dic"),
    "append to a global": (lambda t: OUTSIDE.append(t.output) or 0, "OUTSIDE in place"),
    "np.random": (lambda t: float(np.random.rand() < 2), r"np\.random.*self\.rng\(\)"),
    "random": (lambda t: float(random.random() < 2), r"draws from random"),
    "a generator": (lambda t: float(t.generator.random() < 2), r"self\.generator"),
    "the time": (lambda t: time.perf_counter_ns() % 2**20, "two different computations"),
    "the watcher": (lambda t: t.watcher.scalars({"x": 1}, 1), r"self\.watcher.*var_dic"),
    "the rate": (lambda t: t.opt.do_lr_decay(), "learning rate inside a step"),
    "float()": (lambda t: float(t.output.mean()), "put the array itself in var_dic"),
    "a branch on the step": (lambda t: 1 if t.step > 2 else 0, r"jnp\.where"),
    "the bare module": (lambda t: t.bare(t.input).mean(), r"self\.bare.*part of a Model"),
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_what_a_compiled_step_would_get_wrong_is_refused_with_the_fix(tmp_path, effect):
    act, message = EFFECTS[effect]
    module = Net()
    trainer = classifier(tmp_path, reporting(act), module=module)
    trainer.items, trainer.generator, trainer.bare = [], np.random.default_rng(0), module
    with pytest.raises(HookError, match=message):
        trainer.train()
    assert trainer.items == [] and OUTSIDE == [] and trainer.output is None


def test_a_list_that_grows_by_assignment_is_refused(tmp_path):
    def grow(trainer):
        trainer.items = [*trainer.items, trainer.output.mean()]
        return 0

    trainer = classifier(tmp_path, reporting(grow), epochs=9)
    trainer.items = []
    with pytest.raises(HookError, match=r"traced anew.*self\.items"):
        trainer.train()


def test_without_jit_an_append_collects_plain_arrays(tmp_path):
    trainer = classifier(tmp_path, reporting(lambda t: t.items.append(t.output.mean()) or 0), jit=False)
    trainer.items = []
    trainer.train()
    assert np.isfinite(np.array(trainer.items)).sum() == 6


def test_a_memo_table_is_no_side_effect(tmp_path):
    memo = {}
    trainer = classifier(tmp_path, reporting(lambda t: memo.setdefault("two", 2.0)))
    assert trainer.train()["Train"]["seen"] == [2, 2]


def test_a_network_that_counts_in_a_plain_attribute_is_refused(tmp_path):
    class Counting(Net):
        def __call__(self, x):
            self.calls += 1
            return super().__call__(x)

    module = Counting()
    module.calls = 0
    with pytest.raises(HookError, match=r"'calls'.*nnx\.Variable"):
        classifier(tmp_path, module=module).train()


def test_integer_arithmetic_on_the_counters_is_pythons_or_refused(tmp_path):
    powers = classifier(tmp_path / "a", reporting(lambda t: 2**-t.current_epoch))
    assert powers.train()["Train"]["seen"] == [0.5, 0.25]
    with pytest.raises(HookError, match=r"1\.0 \* self\.step"):
        classifier(tmp_path / "b", reporting(lambda t: t.step * 2**29)).train()


def test_a_partial_over_each_batch_compiles_once(tmp_path):
    class WithPartial(Classifier):
        def loss_of(self, x, y):
            return cross_entropy(self.net(x), y), {}

        def train_epoch(self):
            for x, y in self.datasets.loader_train:
                self.step += 1
                self._train_iteration(self.opt, functools.partial(self.loss_of, x, y))

    trainer, plain = classifier(tmp_path / "a", WithPartial, epochs=3), classifier(tmp_path / "b", epochs=3)
    with compilations() as compiled:
        trainer.train()
    plain.train()
    assert len([name for name in compiled if "step" in name]) <= 2
    assert_same(weights(plain.net), weights(trainer.net), 1e-6)


def test_large_and_private_attributes_of_a_dataset_are_never_stale(tmp_path):
    class Reads(Classifier):
        def compute_loss(self):
            data = self.datasets
            seen = {"replaced": data.replaced[0], "edited": data.edited[0], "private": data._share}
            return Classifier.compute_loss(self)[0], seen

        def _change_lr(self):
            name = ["replaced", "edited", "private", "none"][self.current_epoch - 1]
            self.datasets.replaced = (
                self.datasets.replaced + 1 if name == "replaced" else self.datasets.replaced
            )
            self.datasets.edited[0] += name == "edited"
            self.datasets._share += name == "private"

    trainer = classifier(tmp_path, Reads, epochs=4)
    vars(trainer.datasets).update(replaced=np.zeros(200_000), edited=np.zeros(200_000), _share=0.0)
    assert trainer.train()["Train"] == {
        "replaced": [0, 1, 1, 1],
        "edited": [0, 0, 1, 1],
        "private": [0, 0, 0, 1],
    }
