"""Several updates of the same parameters in one step, and edits around them."""

import copy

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


def test_a_new_forward_pass_may_be_compared_with_a_stopped_earlier_one(tmp_path):
    class Stopped(Twice):
        def data_term(self):
            return ((self.net(self.input) - jax.lax.stop_gradient(self.output)) ** 2).mean()

    class Copied(Twice):
        def train_step(self, batch):
            Classifier.train_step(self, batch)
            self.earlier = jnp.copy(self.output)
            self._train_iteration(self.opt, self.second_loss, tag="Second")

        def data_term(self):
            return ((self.net(self.input) - self.earlier) ** 2).mean()

    compiled, plain = classifier(tmp_path / "a", Stopped), classifier(tmp_path / "b", Copied, jit=False)
    compiled.train_epoch(), plain.train_epoch()
    assert_same(weights(compiled.net), weights(plain.net), 1e-6)


@BOTH_WAYS
def test_a_step_may_set_a_layers_mode_and_rate(tmp_path, jit):
    class Editing(Classifier):
        def train_step(self, batch):
            self.net.module.norm.eval()
            self.net.module.drop.rate = 0.0
            super().train_step(batch)

    module = Net(layered=True)
    module.norm.eval(), module.drop.eval()
    edited = classifier(tmp_path / "a", Editing, module=Net(layered=True), jit=jit)
    expected = classifier(tmp_path / "b", module=module)
    edited.train_epoch(), expected.train_epoch()
    assert_same(weights(edited.net), weights(expected.net), 1e-6)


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


def test_a_loop_that_does_not_count_its_steps_is_refused(tmp_path):
    class Uncounted(Classifier):
        def train_epoch(self):
            for batch in self.datasets.loader_train:
                self._forward(batch)
                self._train_iteration(self.opt, self.compute_loss)

    with pytest.raises(HookError, match=r"self\.step \+= 1"):
        classifier(tmp_path, Uncounted).train()
