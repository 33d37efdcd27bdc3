"""What a run replaces and no checkpoint can hold: a resume never trains without it."""

import itertools
from functools import partial

import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from jflaxit import Optimizer
from jflaxit.dataset import DataLoader
from jflaxit.errors import CheckpointError
from tests.helpers import Classifier, PlainLoop, blobs, classifier, cross_entropy

CHANGES = {
    "activation": lambda trainer: setattr(trainer, "activation", nnx.tanh),
    "penalties": lambda trainer: setattr(trainer, "penalties", [abs]),
    "datasets.dataset_train": lambda trainer: setattr(trainer.datasets, "dataset_train", blobs(seed=5)),
    "datasets.augment": lambda trainer: setattr(
        trainer.datasets, "augment", lambda batch, key: (-batch[0], batch[1])
    ),
    "datasets.loader_train": lambda trainer: setattr(
        trainer.datasets, "loader_train", DataLoader(blobs(seed=5), batch_size=8)
    ),
}


def runs(folder, loop, change, stage):
    """A function that resumes a run which calls `change` before `stage`, from the second epoch on."""

    class Changing(loop):
        def __init__(self, *args):
            super().__init__(*args)
            self.activation, self.penalties, self.paths = nnx.relu, [], []

        def compute_loss(self):
            loss = cross_entropy(self.activation(self.output), self.labels)
            loss += sum(penalty(self.output).mean() for penalty in self.penalties)
            return loss, {"CEP": loss}

    def changed_first(self):
        if self.current_epoch >= 2:
            change(self)
        return getattr(Changing, stage)(self)

    cls = type("Changed", (Changing,), {stage: changed_first})
    return lambda name, epochs: classifier(folder / name, cls, epochs).train(resume=True)


@pytest.mark.filterwarnings("ignore:The run had changed")
@pytest.mark.parametrize(
    ("name", "loop"), [*((name, Classifier) for name in CHANGES), ("activation", PlainLoop)]
)
def test_no_step_is_taken_until_the_program_has_made_the_change_again(tmp_path, name, loop):
    late, early = (runs(tmp_path, loop, CHANGES[name], stage) for stage in ("_change_lr", "train_epoch"))
    early("parts", 3)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"had replaced self.{name}, which training reads"):
            late("parts", 4)
    assert early("parts", 4) == early("whole", 4)


def test_what_training_does_not_read_is_named_and_the_run_goes_on(tmp_path):
    run = runs(tmp_path, Classifier, lambda trainer: trainer.paths.append(tmp_path), "_change_lr")
    run("parts", 2)
    with pytest.warns(match="changed self.paths, which"):
        assert run("parts", 3) == run("whole", 3)


@pytest.mark.filterwarnings("ignore:The run had changed")
def test_setting_it_back_to_what_the_constructor_set_counts_as_setting_it_again(tmp_path):
    def alternate(trainer):
        trainer.activation = nnx.relu if trainer.current_epoch % 2 else nnx.tanh

    resume = runs(tmp_path, Classifier, alternate, "train_epoch")
    resume("parts", 2)
    assert resume("parts", 3) == resume("whole", 3)


def test_a_container_in_the_class_body_is_resumed(tmp_path):
    def resume(name, epochs):
        class Annealed(Classifier):
            weights = {"loss": 1.0}

            def compute_loss(self):
                loss = cross_entropy(self.output, self.labels) * self.weights["loss"]
                return loss, {"CEP": loss}

            def _change_lr(self):
                self.weights["loss"] /= 2

        return classifier(tmp_path / name, Annealed, epochs).train(resume=True)

    resume("parts", 2)
    assert resume("parts", 3) == resume("whole", 3)


@pytest.mark.filterwarnings("ignore:The run had changed")
def test_a_partial_that_was_edited_counts_as_replaced(tmp_path):
    class Clipped(Classifier):
        def __init__(self, *args):
            super().__init__(*args)
            self.clip = partial(jnp.clip, max=9.0)

        def compute_loss(self):
            return self.clip(cross_entropy(self.output, self.labels)), {}

        def _change_lr(self):
            self.clip.keywords["max"] /= 2

    classifier(tmp_path, Clipped, 1).train()
    with pytest.raises(CheckpointError, match=r"self\.clip"):
        classifier(tmp_path, Clipped, 2).train(resume=True)


@pytest.mark.parametrize(
    "rule",
    [
        lambda momentum: {"optimizer": "SGD", "momentum": momentum},
        lambda momentum: {"optimizer": lambda rate: optax.sgd(rate, momentum)},
        lambda momentum: {"optimizer": partial(optax.sgd, momentum=momentum)},
    ],
    ids=["name", "lambda", "partial"],
)
def test_a_resume_with_the_optimizer_that_the_run_had_replaced_is_refused(tmp_path, rule):
    class Switching(Classifier):
        def train_epoch(self):
            if self.current_epoch == 2:
                self.opt = Optimizer(self.net.parameters(), lr=0.1, **rule(0.5))
            super().train_epoch()

    def resume(name, epochs, momentum):
        return classifier(tmp_path / name, Switching, epochs, opt=rule(momentum)).train(resume=True)

    resume("parts", 2, 0.9)
    with pytest.raises(CheckpointError, match=r"replaced self\.opt by .*0\.5"):
        resume("parts", 3, 0.9)
    assert resume("parts", 3, 0.5) == resume("whole", 3, 0.9)
    with pytest.raises(CheckpointError, match=r"replaced self\.opt"):
        resume("parts", 4, 0.9)


def test_a_run_that_builds_its_optimizer_in_each_epoch_is_resumed(tmp_path):
    class Rebuilding(Classifier):
        def train_epoch(self):
            self.opt = Optimizer(self.net.parameters(), "SGD", lr=0.1, weight_decay=0.01 * self.current_epoch)
            super().train_epoch()

    def resume(name, epochs):
        return classifier(tmp_path / name, Rebuilding, epochs).train(resume=True)

    resume("parts", 2)
    assert resume("parts", 3) == resume("whole", 3)


def test_a_replacement_with_a_schedule_must_be_built_and_keeps_its_rate(tmp_path):
    later = {"lr": optax.linear_schedule(0.05, 0, 20)}

    class Switching(Classifier):
        def _change_lr(self):
            super()._change_lr()
            if self.current_epoch == 1:
                self.opt = Optimizer(self.net.parameters(), "SGD", **later)

    def resume(name, epochs, opt=None):
        return classifier(tmp_path / name, Switching, epochs, opt=opt).train(resume=True)

    resume("parts", 2)
    with pytest.raises(CheckpointError, match=r"replaced self\.opt"):
        resume("parts", 4)
    assert resume("parts", 4, later) == resume("whole", 4)


@pytest.mark.parametrize("built_with", [0.1, 0.001])
def test_a_replacement_with_only_another_rate_is_resumed_from_either(tmp_path, built_with):
    first = classifier(tmp_path, epochs=1)
    first.train()
    first.opt, first.nepochs = Optimizer(first.net.parameters(), "SGD", lr=0.001), 2
    first.train()
    resumed = classifier(tmp_path, epochs=3, opt={"lr": built_with})
    resumed.train(resume=True)
    assert resumed.opt.lr == 0.001


def test_new_positions_of_decay_are_resumed(tmp_path):
    def reschedule(trainer):
        if trainer.current_epoch == 2:
            trainer.opt.decay_position, trainer.opt.lr_decay, trainer.opt.lr_reset = [4], 0.5, {3: 0.3}

    resume = runs(tmp_path, Classifier, reschedule, "_change_lr")
    resume("parts", 2)
    assert resume("parts", 5) == resume("whole", 5)


def test_an_iterator_on_the_trainer_is_named_as_lost(tmp_path):
    def resume():
        trainer = classifier(tmp_path, epochs=1)
        trainer.unlabelled = itertools.cycle(DataLoader(blobs()))
        trainer.train(resume=True)

    resume()
    with pytest.warns(match="changed self.unlabelled, which"):
        resume()
