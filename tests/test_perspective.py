import jax
import numpy as np
import pytest
from flax import linen, nnx
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jflaxit.errors import ConfigError
from jflaxit.model import Model
from jflaxit.perspective import FeatureVisualization

X = np.random.default_rng(0).normal(size=(2, 8, 8, 1)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self, transform=lambda function: function):
        rngs = nnx.Rngs(0)
        self.body = nnx.Sequential(
            nnx.Conv(1, 4, (3, 3), rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        )
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.unused = nnx.Linear(4, 4, rngs=rngs)
        self.transform = transform

    def __call__(self, x, gain=1.0):
        maps = self.transform(lambda body, x: body(x))(self.body, x * gain)
        return self.head(self.head(maps.mean((1, 2))))


@pytest.mark.parametrize("transform", [lambda function: function, nnx.jit, nnx.remat])
def test_activations_are_the_layers_outputs_in_eval_mode(tmp_path, transform):
    module = Net(transform)
    viewer = FeatureVisualization(module, tmp_path)
    for gain in (1.0, 2.0):
        found = viewer.trace_activation((X, gain), ["body.layers.0", "body", "head"])
        convolved = module.body.layers[0](X * gain)
        assert list(found) == ["body.layers.0", "body", "head", "head#2"]
        np.testing.assert_allclose(found["body.layers.0"], convolved, atol=1e-5)
        np.testing.assert_allclose(found["body"], convolved, atol=1e-3)
        np.testing.assert_allclose(found["head#2"], module.head(found["head"]), atol=1e-5)


def test_tracing_changes_neither_the_model_nor_the_folder(tmp_path):
    model = Model(Net(), verbose=False)
    graphdef, state = nnx.split(model.module)
    before = [str(leaf) for leaf in jax.tree.leaves(state)]
    FeatureVisualization(model, tmp_path).trace_activation(X, "body.layers.1")
    assert nnx.graphdef(model.module) == graphdef and model.training
    assert [str(leaf) for leaf in jax.tree.leaves(nnx.state(model.module))] == before
    assert not list(tmp_path.iterdir())


def test_each_channel_is_drawn_on_its_own_scale(tmp_path):
    found = FeatureVisualization(Net(), tmp_path).show_feature_trace(X, ["body", "head"], 3, grid_size=(2, 2))
    picture = np.asarray(Image.open(tmp_path / "plots/Features/body/00000003.png"))
    channel = found["body"][0, :, :, 1]
    np.testing.assert_allclose(
        picture[:64:8, 66::8], (channel - channel.min()) / np.ptp(channel) * 255, atol=0.6
    )
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()
    assert sorted(tags["images"]) == ["Features/body", "Features/head", "Features/head#2"]
    assert tags["tensors"] == ["Structure/Net"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_layer_gone_nan_is_magenta(tmp_path):
    FeatureVisualization(Net(), tmp_path).show_feature_trace(X * np.nan, "body")
    assert Image.open(tmp_path / "plots/Features/body/00000000.png").getpixel((0, 0)) == (255, 0, 255)


def test_layers_of_a_linen_model_are_traced(tmp_path):
    class Small(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(2)(linen.Dense(3, use_bias=False)(x))

    model = Model(Small(), verbose=False, example_input=X)
    viewer = FeatureVisualization(model, tmp_path)
    assert viewer.layers_names == ["Dense_0", "Dense_1"]
    expected = X @ model.named_weights()["Dense_1.kernel"]
    np.testing.assert_allclose(viewer.trace_activation(X, ["Dense_1"])["Dense_1"], expected, atol=1e-6)


def test_a_misspelt_or_idle_layer_is_named(tmp_path):
    viewer = FeatureVisualization(Net(), tmp_path)
    with pytest.raises(ConfigError, match=r"no layer 'haed'.*\['head'"):
        viewer.trace_activation(X, ["haed"])
    with pytest.raises(ConfigError, match=r"does not call \['unused'\]"):
        viewer.trace_activation(X, ["unused"])
