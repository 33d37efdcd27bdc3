import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen, nnx

from jflaxit import Model, Optimizer
from jflaxit.errors import CheckpointError, ConfigError
from tests.helpers import Classifier, Net, assert_same, blobs, classifier, weights

X = blobs(8)[0]


def model(module=None, **options):
    return Model(module or Net(layered=True), verbose=False, **options)


class Mixed(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(10, 256, rngs=rngs)
        self.norm = nnx.LayerNorm(256, rngs=rngs)
        self.linear = nnx.Linear(256, 128, use_bias=False, rngs=rngs)
        self.conv = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)


def test_weights_are_kept_by_default():
    assert_same(weights(model(Net())), weights(model(Net(), init_method=None)))
    np.testing.assert_array_equal(model(Net())(X), Net()(X))


@pytest.mark.parametrize(
    ("method", "variance"),
    [
        ("kaiming", lambda fan_in, fan_out: 2 / fan_in),
        ("xavier", lambda fan_in, fan_out: 2 / (fan_in + fan_out)),
        (jax.nn.initializers.normal(0.02), lambda fan_in, fan_out: 0.02**2),
    ],
)
def test_init_method_redraws_kernels_and_nothing_else(method, variance):
    before, after = model(Mixed()).named_weights(), model(Mixed(), init_method=method).named_weights()
    fans = {"linear.kernel": (256, 128), "conv.kernel": (288, 576), "attention.query.kernel": (128, 128)}
    for name, fan in fans.items():
        assert np.var(after[name]) == pytest.approx(variance(*fan), rel=0.05)
    for name in before:
        assert np.array_equal(before[name], after[name]) != name.endswith("kernel")


def test_a_redraw_follows_the_seed_of_the_module():
    a, same, other = (weights(model(Net(seed=seed), init_method="kaiming")) for seed in (0, 0, 1))
    assert_same(a, same)
    assert not np.array_equal(a["0.head.kernel"], other["0.head.kernel"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_method": "kaming"}, "'kaiming', 'xavier'"),
        ({"gpu_ids_abs": [99]}, r"0 \(\w+:0"),
        ({"gpu_ids_abs": [0, 0]}, "distinct"),
        ({"gpu_ids_abs": "0"}, '"all"'),
        ({"check_point_pos": 0}, "positive integer"),
    ],
)
def test_a_bad_argument_lists_what_is_valid(options, message):
    with pytest.raises(ConfigError, match=message):
        model(**options)


def test_parameters_are_picked_by_name_pattern_or_filter():
    net = model()

    def names(*filters):
        return [member.name for member in net.parameters(*filters).members]

    assert names("head") == ["head.bias", "head.kernel"]
    assert names("*.bias") == ["head.bias", "norm.bias"]
    assert names(nnx.PathContains("body"), "norm.scale") == ["body.kernel", "norm.scale"]
    assert net.num_params == sum(leaf.size for leaf in jax.tree.leaves(net.parameters())) == 83
    with pytest.raises(ConfigError, match=r"'haed' picks no parameter.*head\.kernel"):
        net.parameters("haed")


def test_train_mode_advances_layer_state_and_eval_mode_does_not():
    net = model()
    assert not np.array_equal(net(X), net(X))
    assert np.any(net.module.norm.mean[...] != 0)
    before = weights(net.eval())
    np.testing.assert_array_equal(net(X), net(X))
    assert_same(before, weights(net))


def test_a_call_works_under_the_callers_own_transformations():
    net = model()
    before = weights(net)
    assert jax.jit(jax.grad(lambda x: net(x).sum()))(X).shape == X.shape
    assert_same(before, weights(net))


@pytest.mark.parametrize("wrapper", [nnx.SpectralNorm, nnx.WeightNorm])
def test_a_normalizing_wrapper_leaves_the_stored_kernel(wrapper):
    layer = nnx.Linear(5, 3, rngs=nnx.Rngs(0))
    kernel, net = np.array(layer.kernel[...]), model(wrapper(layer, rngs=nnx.Rngs(1)))
    assert not np.allclose(net(X), X @ kernel)
    net.eval()(X)
    np.testing.assert_array_equal(layer.kernel[...], kernel)


def test_saved_weights_come_back_with_their_layer_state(tmp_path):
    net, other = model(), model(Net(layered=True, seed=1))
    net(X)
    net.save_weights(tmp_path / "w.safetensors")
    other.load_weights(tmp_path / "w.safetensors")
    assert_same(weights(net), weights(other))
    stored = safetensors.numpy.load_file(tmp_path / "w.safetensors")
    np.testing.assert_array_equal(stored["norm.mean"], other.module.norm.mean[...])


def test_bfloat16_weights_round_trip(tmp_path):
    net, other = (model(nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(n))) for n in (0, 1))
    net.check_point("a/b", 3, tmp_path)
    other.load_point("a/b", 3, tmp_path)
    assert other.module.kernel.dtype == jnp.bfloat16
    np.testing.assert_array_equal(net.module.kernel[...], other.module.kernel[...])


def test_weights_that_do_not_fit_are_named_and_nothing_is_loaded(tmp_path):
    model(Net(seed=1, classes=4)).save_weights(tmp_path / "w")
    net = model()
    before = weights(net)
    with pytest.raises(
        CheckpointError, match=r"head\.kernel \(8, 4\).*missing.*norm\.mean.*only.*body\.bias"
    ):
        net.load_weights(tmp_path / "w")
    (tmp_path / "w").write_bytes((tmp_path / "w").read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="not a whole safetensors file"):
        net.load_weights(tmp_path / "w")
    safetensors.numpy.save_file({}, tmp_path / "w", {"jflaxit_weights_version": "2"})
    with pytest.raises(CheckpointError, match="Upgrade"):
        net.load_weights(tmp_path / "w")
    assert_same(before, weights(net))


def test_a_loose_load_takes_the_names_that_match():
    net = model()
    net.load_weights({"head.bias": np.ones(3), "elsewhere": np.ones(1)}, strict=False)
    np.testing.assert_array_equal(net.module.head.bias[...], 1)
    with pytest.raises(CheckpointError, match="elsewhere"):
        net.load_weights({"elsewhere": np.ones(1)}, strict=False)


def test_models_that_share_a_layer_train_it_together(tmp_path):
    class ThroughTwin(Classifier):
        def compute_loss(self):
            self.output = self.twin(self.input)
            return super().compute_loss()

    direct, shared = classifier(tmp_path / "a"), classifier(tmp_path / "b", ThroughTwin)
    shared.twin = model(nnx.Sequential(shared.net.module))
    direct.train(), shared.train()
    assert_same(weights(direct.net), weights(shared.net), 1e-6)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(8)(x))
        return linen.Dense(3)(linen.Dropout(0.2, deterministic=not train)(linen.relu(x)))


def test_a_linen_module_trains_and_evaluates_as_linen_does(tmp_path):
    with pytest.raises(ConfigError, match="example_input"):
        Model(LinenNet())
    trainer = classifier(tmp_path, epochs=20, valid=True)
    net = trainer.net = model(LinenNet(), example_input=X)
    trainer.opt = Optimizer(net.parameters(), "Adam", lr=0.05)
    losses = trainer.train()["Train"]["CEP"]
    assert losses[-1] < losses[0] / 2
    variables = {"params": {}, "batch_stats": {}}
    for name, cell in net.saved_cells().items():
        layer, key = name.split(".")
        variables["params" if cell.is_parameter else "batch_stats"].setdefault(layer, {})[key] = cell.value
    assert np.any(variables["batch_stats"]["BatchNorm_0"]["mean"] != 0)
    np.testing.assert_allclose(net.eval()(X), LinenNet().apply(variables, X, train=False), atol=1e-6)


def test_a_mode_that_is_a_field_of_a_linen_module_follows_eval():
    net = model(linen.Dropout(0.5, deterministic=False), example_input=X)
    assert not np.array_equal(net(X), X)
    np.testing.assert_array_equal(net.eval()(X), X)


def test_a_mode_that_is_off_by_default_follows_train_and_one_that_was_switched_off_stays():
    def dropping(default):
        class Dropping(linen.Module):
            train: bool = default

            @linen.compact
            def __call__(self, x):
                return linen.Dropout(0.5, deterministic=not self.train)(x)

        return model(Dropping(train=False), example_input=X)

    assert not np.array_equal(dropping(False)(X), X)
    np.testing.assert_array_equal(dropping(True)(X), X)


def test_a_linen_module_carries_its_state_in_eval_mode():
    class Counting(linen.Module):
        @linen.compact
        def __call__(self, x):
            count = self.variable("carry", "count", jnp.zeros, ())
            count.value += 1
            return count.value

    net = model(Counting(), example_input=X).eval()
    assert [net(X), net(X)] == [2, 3]


def test_a_linen_module_that_asks_what_is_mutable_is_told_its_mode():
    class Asking(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.BatchNorm(use_running_average=not self.is_mutable_collection("batch_stats"))(x)

    net = model(Asking(), example_input=X).eval()
    np.testing.assert_allclose(net(X)[:2], net(X[:2]), atol=1e-6)


def test_layers_stacked_for_scan_are_initialized_as_single_ones():
    stack = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(0), 6)
    )
    kernel = model(stack, init_method="kaiming").module.kernel[...]
    assert np.var(kernel) == pytest.approx(2 / 64, rel=0.05) and not np.array_equal(kernel[0], kernel[1])


def test_setting_an_attribute_of_the_module_on_the_model_reaches_the_module():
    net = model(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    net.rate = 0.0
    np.testing.assert_array_equal(net(X), X)
