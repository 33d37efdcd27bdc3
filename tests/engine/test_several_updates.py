"""Several updates of the same parameters in one step, and edits around them."""

import copy
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit import Model
from jflaxit.errors import ConfigError, HookError
from tests.helpers import Classifier, Net, assert_same, blobs, classifier, cross_entropy, weights

BOTH_WAYS = pytest.mark.parametrize("jit", [True, False])


class Twice(Classifier):
    def train_step(self, batch):
        super().train_step(batch)
        self._train_iteration(self.opt, self.second_loss, tag="Second")

    def second_loss(self):
        return self.data_term() + sum((weight**2).sum() for weight in self.net.parameters()), {}


@BOTH_WAYS
def test_a_loss_of_an_output_from_before_an_update_is_refused(tmp_path, jit):
    class Outdated(Twice):
        def data_term(self):
            return cross_entropy(self.output, self.labels)

    with pytest.raises(HookError, match="before an earlier update"):
        classifier(tmp_path, Outdated, jit=jit).train_epoch()


class Stopped(Twice):
    def data_term(self):
        output = self.net(self.input)
        pseudo_labels = self.output.argmax(-1)
        return ((output - jax.lax.stop_gradient(self.output)) ** 2).mean() + cross_entropy(
            output, pseudo_labels
        )


class StoppedByHand(Stopped):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.step += 1
            self._forward(batch)
            self._train_iteration(self.opt, self.compute_loss)
            self._train_iteration(self.opt, self.second_loss, tag="Second")


@pytest.mark.parametrize(("cls", "jit"), [(Stopped, False), (StoppedByHand, True)])
def test_an_earlier_output_may_be_used_where_no_gradient_flows(tmp_path, cls, jit):
    compiled, plain = classifier(tmp_path / "a", Stopped), classifier(tmp_path / "b", cls, jit=jit)
    compiled.train_epoch(), plain.train_epoch()
    assert_same(weights(compiled.net), weights(plain.net), 1e-6)


def test_a_loop_of_ones_own_is_refused_a_gradient_through_an_earlier_output(tmp_path):
    class Outdated(StoppedByHand):
        def data_term(self):
            return cross_entropy(self.output, self.labels)

    with pytest.raises(HookError, match="before an earlier update"):
        classifier(tmp_path, Outdated).train_epoch()


@BOTH_WAYS
def test_a_step_may_set_a_layers_mode_and_rate(tmp_path, jit):
    class Editing(Classifier):
        def train_step(self, batch):
            self.net.module.norm.eval()
            self.net.module.drop.rate = np.float32(0)
            super().train_step(batch)

    module = Net(layered=True)
    module.norm.eval(), module.drop.eval()
    edited = classifier(tmp_path / "a", Editing, module=Net(layered=True), jit=jit)
    expected = classifier(tmp_path / "b", module=module)
    edited.train_epoch(), expected.train_epoch()
    assert_same(weights(edited.net), weights(expected.net), 1e-6)


def test_a_look_at_the_module_changes_no_dropout_mask(tmp_path):
    class Looking(Classifier):
        def train_step(self, batch):
            assert self.net.module.drop.rate > 0
            super().train_step(batch)

    looking = classifier(tmp_path / "a", Looking, module=Net(layered=True))
    plain = classifier(tmp_path / "b", Looking, module=Net(layered=True), jit=False)
    looking.train_epoch(), plain.train_epoch()
    assert_same(weights(looking.net), weights(plain.net), 1e-5)


def test_a_layers_number_follows_the_step_once_it_is_a_variable(tmp_path):
    class Tempered(Net):
        def __init__(self, tau):
            super().__init__()
            self.tau = tau

        def __call__(self, x):
            return super().__call__(x) / self.tau

    class Assigning(Classifier):
        def train_step(self, batch):
            self.net.module.tau = 1 / self.step
            super().train_step(batch)

    class Advised(Classifier):
        def train_step(self, batch):
            self.net.module.tau[...] = 1 / self.step
            super().train_step(batch)

    with pytest.raises(HookError, match=r"layer.tau\[...\] = value"):
        classifier(tmp_path / "a", Assigning, module=Tempered(1.0)).train_epoch()
    advised = classifier(tmp_path / "b", Advised, module=Tempered(nnx.Variable(jnp.float32(1))))
    plain = classifier(tmp_path / "c", Assigning, module=Tempered(1.0), jit=False)
    advised.train_epoch(), plain.train_epoch()
    assert_same(weights(plain.net), {k: v for k, v in weights(advised.net).items() if "tau" not in k}, 1e-5)


def freeze_then_train(net, x):
    net.train()
    net.module.norm.eval()
    net.train()


def freeze_a_held_module_again(net, x):
    (module := net.module).eval()
    net.train()
    module.eval()


def thaw_through_a_module_held_earlier(net, x):
    module = net.module
    net.module.norm.eval()
    net(x)
    module.train()


def freeze_then_evaluate(net, x):
    net.module.norm.eval()
    with net.evaluating():
        net.module.norm.train()
        net(x)


@BOTH_WAYS
@pytest.mark.parametrize(
    "prepare",
    [freeze_then_train, thaw_through_a_module_held_earlier, freeze_a_held_module_again, freeze_then_evaluate],
)
def test_the_last_mode_that_a_step_sets_holds(tmp_path, prepare, jit):
    class Preparing(Classifier):
        def train_step(self, batch):
            prepare(self.net, batch[0])
            super().train_step(batch)

    trainer = classifier(tmp_path, Preparing, module=Net(layered=True), jit=jit)
    trainer.train_epoch()
    assert trainer.net.module.norm.mean[...].any() == (
        prepare in (freeze_then_train, thaw_through_a_module_held_earlier)
    )


@pytest.mark.parametrize("ema", [None, 0.9])
def test_a_step_evaluates_the_moving_average_and_sends_no_gradient_into_it(tmp_path, ema):
    class SelfTaught(Classifier):
        def train_step(self, batch):
            with self.net.evaluating():
                self.target = self.net(batch[0] + 1) + self.net.module(batch[0])
            super().train_step(batch)

        def compute_loss(self):
            return cross_entropy(self.output, self.labels) + ((self.output - self.target) ** 2).mean(), {}

    both = [classifier(tmp_path / str(jit), SelfTaught, opt={"ema": ema}, jit=jit) for jit in (True, False)]
    for trainer in both:
        trainer.train_epoch()
    assert_same(*(weights(trainer.net) for trainer in both), 1e-6)


def test_a_hook_may_evaluate_for_a_while(tmp_path):
    class Peeking(Classifier):
        def train_step(self, batch):
            with self.net.evaluating():
                self.before = self.net(batch[0])
            super().train_step(batch)

    trainer = classifier(tmp_path, Peeking, module=Net(layered=True))
    expected = copy.deepcopy(trainer.net).eval()(blobs()[0])
    trainer.train_step(blobs())
    np.testing.assert_allclose(trainer.before, expected, atol=1e-6)
    assert trainer.net.module.norm.mean[...].any()


@BOTH_WAYS
def test_a_moving_average_keeps_a_mask_that_follows_each_update(tmp_path, jit):
    class Pruning(Classifier):
        def train_step(self, batch):
            super().train_step(batch)
            self.net.module.head.bias[...] *= jnp.array([0, 1, 1])

    trainer = classifier(tmp_path, Pruning, opt={"ema": 0.9}, jit=jit)
    trainer.train_epoch()
    average, last = copy.deepcopy(trainer.net.eval()).module.head.bias[...], trainer.net.module.head.bias[...]
    assert abs(average[0]) < 1e-7 < abs(average[1] - last[1])


class Shaken(Classifier):
    def train_step(self, batch):
        self.net.module.head.bias[...] += 1
        self._forward(batch)
        self._train_iteration(self.opt, self.compute_loss)
        self.net.module.head.bias[...] -= 1
        self.net.module.head.kernel[...] *= 0.99


class ShakenByHand(Shaken):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.step += 1
            inspect.unwrap(Shaken.train_step)(self, batch)


@pytest.mark.parametrize(
    ("cls", "jit", "accumulate"), [(Shaken, True, 2), (Shaken, False, 1), (ShakenByHand, True, 2)]
)
def test_the_moving_average_is_of_the_weights_that_each_update_is_left_with(tmp_path, cls, jit, accumulate):
    trainer = classifier(tmp_path, cls, 2, opt={"ema": 0.5, "lr": 0.0, "accumulate": accumulate}, jit=jit)
    first = trainer.net.module.head.kernel[...]
    trainer.train()
    steps = np.arange(accumulate, trainer.step + 1, accumulate)
    expected = first * np.average(0.99**steps, weights=2.0 ** np.arange(len(steps)))
    average = copy.deepcopy(trainer.net.eval()).module.head
    np.testing.assert_allclose(average.kernel[...], expected, atol=1e-6)
    np.testing.assert_allclose(average.bias[...], 0, atol=1e-6)


def test_pruning_after_a_loop_of_ones_own_holds_for_the_moving_average(tmp_path):
    class Pruned(ShakenByHand):
        def train_epoch(self):
            super().train_epoch()
            self.net.module.body.kernel[...] *= jnp.arange(8) > 0

    trainer = classifier(tmp_path, Pruned, opt={"ema": 0.9})
    trainer.train_epoch()
    average = copy.deepcopy(trainer.net.eval()).module.body.kernel[...]
    assert not average[:, 0].any() and average[:, 1:].all()


def test_a_teacher_in_eval_mode_uses_its_average_in_a_students_step(tmp_path):
    first = classifier(tmp_path / "teacher", opt={"ema": 0.9})
    first.train_epoch()

    class Student(Classifier):
        def train_step(self, batch):
            self.taught = self.teacher(batch[0])
            super().train_step(batch)

    student = classifier(tmp_path / "student", Student)
    student.teacher = first.net.eval()
    student.train_step(blobs())
    np.testing.assert_allclose(student.taught, student.teacher(blobs()[0]), atol=1e-6)


def test_statistics_that_validation_sets_on_purpose_stay(tmp_path):
    class Syncing(Classifier):
        def valid_epoch(self):
            self.target.follow(self.net, 0)

    trainer = classifier(tmp_path, Syncing, 1, Net(layered=True))
    trainer.target = copy.deepcopy(trainer.net)
    trainer.train()
    assert_same(weights(trainer.target), weights(trainer.net))


def test_a_follower_may_have_fewer_layers_but_not_others_or_fewer_bits():
    def model(*widths, **options):
        layers = (nnx.Linear(2, width, rngs=nnx.Rngs(len(widths)), **options) for width in widths)
        return Model(nnx.Sequential(*layers), verbose=False)

    follower, leader = model(2), model(2, 3)
    expected = (follower.module.layers[0].kernel[...] + leader.module.layers[0].kernel[...]) / 2
    follower.follow(leader, 0.5)
    np.testing.assert_allclose(follower.module.layers[0].kernel[...], expected, atol=1e-7)
    with pytest.raises(ConfigError, match=r"layers\.1\.bias"):
        leader.follow(follower, 0.5)
    with pytest.raises(ConfigError, match="bfloat16"):
        model(2, param_dtype=jnp.bfloat16).follow(leader, 0.999)


def test_a_gradient_penalty_from_outside_an_uncompiled_hook_is_refused(tmp_path):
    class Penalized(Classifier):
        def train_step(self, batch):
            self.penalty = (jax.grad(lambda x: self.net(x).sum())(batch[0]) ** 2).mean()
            super().train_step(batch)

        def compute_loss(self):
            return cross_entropy(self.output, self.labels) + self.penalty, {}

    with pytest.raises(HookError, match=r"self\.penalty was computed"):
        classifier(tmp_path, Penalized, jit=False).train_epoch()


def test_a_loop_that_does_not_count_its_steps_is_refused(tmp_path):
    class Uncounted(Classifier):
        def train_epoch(self):
            for batch in self.datasets.loader_train:
                self._forward(batch)
                self._train_iteration(self.opt, self.compute_loss)

    with pytest.raises(HookError, match=r"self\.step \+= 1"):
        classifier(tmp_path, Uncounted).train()
