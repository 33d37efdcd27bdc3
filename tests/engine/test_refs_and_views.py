"""JAX's mutable refs, and layers that take their mode from Flax's `view`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit import Model, Predictor
from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import ConfigError, HookError
from tests.helpers import Convolutional, Net, assert_same, classifier, weights


def through_a_ref(x):
    ref = jax.new_ref(jnp.zeros_like(x))
    ref[...] = x
    return ref[...]


def test_a_ref_is_refused_unless_it_stays_inside_a_jit(tmp_path):
    def trained(name, layer):
        trainer = classifier(tmp_path / name, module=nnx.Sequential(Net(), layer))
        trainer.train_epoch()
        return weights(trainer.net)

    with pytest.raises(HookError, match=r"jax\.Ref"):
        trained("bare", through_a_ref)
    assert_same(trained("inside", jax.jit(through_a_ref)), trained("plain", lambda x: x), 1e-6)


def test_a_module_that_holds_refs_is_refused():
    with pytest.raises(ConfigError, match=r"body\.bias of Net is a jax\.Ref"):
        Model(nnx.with_vars(Net(), ref=True))


def test_a_layer_with_its_own_set_view_follows_the_mode():
    class Offset(nnx.Module):
        def __init__(self):
            self.by = 100.0

        def set_view(self, deterministic=None):
            self.by = 0.0 if deterministic else 100.0

        def __call__(self, x):
            return x + self.by

    net, zero = Model(nnx.Sequential(Offset()), verbose=False), jnp.zeros(1)
    with net.evaluating():
        assert net(zero) == 0
    assert net(zero) == 100 and net.eval()(zero) == 0 and net.train()(zero) == 100


def test_a_convolutional_network_that_writes_to_a_ref_is_exported_in_order(tmp_path):
    class Buffered(Convolutional):
        def __call__(self, x):
            ref = jax.new_ref(self.head.bias[...])
            ref[...] = super().__call__(x).sum(0)
            return ref[...][None]

    images = np.random.default_rng(0).normal(size=(8, 4, 8, 1)).astype(np.float32)
    data = DataLoadersFactory.from_datasets((images, np.arange(8) % 3), batch_size=1)
    trainer = classifier(tmp_path, epochs=1, module=Buffered(), data=data, jit=False)
    trainer.train()
    np.testing.assert_allclose(
        Predictor(tmp_path)(images), [trainer.net(image[None])[0] for image in images], atol=1e-5
    )
