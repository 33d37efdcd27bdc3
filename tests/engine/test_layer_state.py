"""What a forward pass leaves in a module, and calls under a hook's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit import Model
from jflaxit.errors import HookError
from tests.helpers import Classifier, Net, PlainLoop, assert_same, classifier, cross_entropy, weights

MODES = [(Classifier, True), (Classifier, False), (PlainLoop, True)]


class Penalized(Net):
    def __init__(self):
        super().__init__()
        self.penalty = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        hidden = self.features(x)
        self.penalty[...] = (hidden**2).mean()
        self.sow(nnx.Intermediate, "spread", hidden.std())
        return self.head(hidden)


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
@pytest.mark.parametrize(("base", "jit"), MODES)
def test_losses_left_in_variables_or_sown_are_trained_on_and_validated(tmp_path, base, jit):
    def trained(name, base, extra, **options):
        class WithExtra(base):
            def compute_loss(self):
                return cross_entropy(self.output, self.labels) + extra(self), {}

            def compute_valid(self):
                return {"extra": extra(self)}

        trainer = classifier(tmp_path / name, WithExtra, module=Penalized(), valid=True, **options)
        return trainer.train()["Valid"], trainer.net.named_weights()

    def recomputed(trainer):
        hidden = trainer.net.features(trainer.input)
        return (hidden**2).mean() + hidden.std()

    def read(trainer):
        return trainer.net.module.penalty[...] + trainer.net.module.spread[0]

    for expected, found in zip(
        trained("a", Classifier, recomputed), trained("b", base, read, jit=jit), strict=True
    ):
        assert_same(expected, found, 1e-6)


def forward_by(forward):
    class Transformed(Classifier):
        def _forward(self, batch):
            self.input, self.ground_truth, _ = self.get_data_from_batch(batch, self.device)
            self.output = forward(self, self.input)

    return Transformed


@pytest.mark.parametrize(
    ("forward", "layered"),
    [
        (lambda t, x: nnx.remat(lambda module, x: module(x))(t.net.module, x), True),
        (lambda t, x: jax.checkpoint(t.net)(x), False),
        (lambda t, x: jax.jit(t.net)(x), False),
    ],
)
def test_a_forward_pass_under_remat_or_jit_trains_the_same(tmp_path, forward, layered):
    # A call through `net.module` has dropout masks of its own.
    direct = forward_by(lambda t, x: t.net.module(x)) if layered else Classifier
    plain = classifier(tmp_path / "a", direct, module=Net(layered))
    transformed = classifier(tmp_path / "b", forward_by(forward), module=Net(layered))
    plain.train(), transformed.train()
    assert_same(weights(plain.net), weights(transformed.net), 1e-6)


def test_a_transformation_that_would_lose_layer_state_is_refused(tmp_path):
    trainer = classifier(
        tmp_path, forward_by(lambda t, x: jax.checkpoint(t.net)(x)), module=Net(layered=True)
    )
    with pytest.raises(HookError, match=r"only under jax\.checkpoint.*nnx\.remat"):
        trainer.train()


def test_no_gradient_flows_into_a_teacher_that_follows_the_student(tmp_path):
    class Follows(Classifier):
        def train_step(self, batch):
            ours, theirs = self.net.module.head.kernel, self.teacher.module.head.kernel
            theirs[...] = 0.5 * theirs[...] + 0.5 * self.cut(ours[...])
            super().train_step(batch)

        def compute_loss(self):
            return ((self.output - self.teacher(self.input)) ** 2).mean(), {}

    results = []
    for cut in (jax.lax.stop_gradient, lambda x: x):
        trainer = classifier(tmp_path / str(len(results)), Follows)
        trainer.teacher, trainer.cut = Model(Net(seed=1), verbose=False), cut
        trainer.train()
        results.append(weights(trainer.net, trainer.teacher))
    assert_same(*results, 1e-7)


def test_a_stored_jit_sees_the_current_weights_and_attributes(tmp_path):
    class Jitted(Classifier):
        def compute_loss(self):
            return cross_entropy(self.output, self.labels), {"scale": self.scaled(1.0)}

        def valid_epoch(self):
            self.scale += 1
            x = self.datasets.samples_train[0]
            return {"gap": abs(self.predict(x) - self.net(x)).max()}

    trainer = classifier(tmp_path, Jitted, epochs=2)
    trainer.scale, trainer.scaled = 1.0, jax.jit(lambda x: trainer.scale * x)
    trainer.predict = jax.jit(lambda x: trainer.net(x))
    history = trainer.train()
    assert history["Train"]["scale"] == [1, 2] and max(history["Valid"]["gap"]) < 1e-6


def test_a_cache_lasts_through_an_evaluation_and_no_longer(tmp_path):
    class Remembers(nnx.Module):
        def __init__(self):
            self.total = nnx.Cache(jnp.zeros(()))

        def __call__(self, x):
            self.total[...] += x
            return self.total[...]

    net = Model(Remembers(), verbose=False)
    with net.evaluating():
        assert [net(1.0), net(1.0)] == [1, 2]
    np.testing.assert_array_equal(net.module.total[...], 0)


@pytest.mark.parametrize(("base", "jit"), MODES)
def test_a_hook_reads_an_array_that_the_forward_pass_has_put_in_place_of_none(tmp_path, base, jit):
    class Leaving(Net):
        def __init__(self):
            super().__init__()
            self.penalty = nnx.data(None)

        def __call__(self, x):
            self.penalty = (self.features(x) ** 2).mean()
            return super().__call__(x)

    def trained(name, penalty_of):
        class Penalizing(base):
            def compute_loss(self):
                return cross_entropy(self.output, self.labels) + penalty_of(self), {}

        trainer = classifier(tmp_path / name, Penalizing, module=Leaving(), jit=jit)
        trainer.train()
        return weights(trainer.net)

    left = trained("a", lambda self: self.net.module.penalty)
    assert_same(left, trained("b", lambda self: (self.net.features(self.input) ** 2).mean()), 1e-6)


@pytest.mark.parametrize(("cls", "jit"), MODES)
def test_a_parameter_that_is_set_from_the_input_is_refused_and_a_masked_one_is_not(tmp_path, cls, jit):
    class Centring(Net):
        def __call__(self, x):
            self.body.kernel[...] *= jnp.tri(5, 8)
            self.head.bias[...] = -x.mean(0)[:3]
            return super().__call__(x)

    class Masked(Net):
        def __call__(self, x):
            self.body.kernel[...] *= jnp.tri(5, 8)
            return nnx.remat(Net.__call__)(self, x)

    with pytest.raises(HookError, match=r"sets the parameter head\.bias from its input"):
        classifier(tmp_path / "a", cls, module=Centring(), jit=jit).train()
    losses = classifier(tmp_path, cls, module=Masked(), jit=jit).train()["Train"]["CEP"]
    assert losses[1] < losses[0]
