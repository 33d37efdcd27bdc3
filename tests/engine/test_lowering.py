import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.engine import engine
from jflaxit.engine.program import Program
from jflaxit.errors import ConfigError
from jflaxit.fastcpu import scratch
from jflaxit.trainer import SupSingleModelTrainer
from tests.helpers import (
    Classifier,
    Convolutional,
    assert_same,
    blobs,
    classifier,
    cross_entropy,
    weights,
)


def convolutional(logdir, **options):
    images = np.random.default_rng(0).normal(size=(24, 4, 8, 1)).astype(np.float32)
    data = DataLoadersFactory.from_datasets((images, blobs()[1]), batch_size=8)
    trainer = classifier(logdir, module=Convolutional(), data=data, gpus=[], **options)
    trainer.train()
    steps = [program for _, programs in trainer._engine.compiler._jobs.values() for _, program in programs]
    return weights(trainer.net), str(steps[0].trace.jaxpr)


def test_the_fast_forms_train_as_xlas_own_and_can_be_switched_off(tmp_path):
    fast, fast_text = convolutional(tmp_path / "a")
    plain, plain_text = convolutional(tmp_path / "b", fast_cpu=False)
    assert "select_and_scatter" in plain_text and "select_and_scatter" not in fast_text
    assert_same(plain, fast, 1e-5)
    narrow, _ = convolutional(tmp_path / "c", precision="bfloat16")
    assert_same(plain, narrow, 1e-2)
    assert np.abs(plain["0.conv.kernel"] - narrow["0.conv.kernel"]).max() > 1e-5


def test_bfloat16_rounds_the_operands_of_products_and_keeps_the_state_in_float32(tmp_path):
    class Probes(Classifier):
        def compute_loss(self):
            near_one = jnp.full((2, 2), 1 + 2**-10) + 0 * self.step
            exact = jnp.dot(near_one, near_one, precision="highest")
            return cross_entropy(self.output, self.labels), {
                "narrow": (near_one @ near_one)[0, 0],
                "exact": exact[0, 0],
            }

    trainer = classifier(tmp_path, Probes, opt={"optimizer": "Adam", "lr": 1e-5}, precision="bfloat16")
    before = weights(trainer.net)
    history = trainer.train()["Train"]
    assert history["narrow"] == [2, 2] and history["exact"][0] == pytest.approx(2 * (1 + 2**-10) ** 2)
    state = jax.tree.leaves([trainer.net.parameters(), trainer.opt.state.value["rule"]["buffers"]])
    assert {leaf.dtype.name for leaf in state} == {"float32"} and trainer.opt.lr == 1e-5
    # Updates this small would vanish in 16-bit weights.
    assert (weights(trainer.net)["0.head.kernel"] != before["0.head.kernel"]).all()


@pytest.mark.parametrize("options", [{"precision": "float16"}, {"precision": "bfloat16", "jit": False}])
def test_a_precision_that_would_not_be_used_is_refused(tmp_path, options):
    with pytest.raises(ConfigError, match="float32"):
        classifier(tmp_path, **options)


def test_a_step_with_much_scratch_runs_within_its_call_and_trains_the_same(tmp_path, monkeypatch):
    plain, _ = convolutional(tmp_path / "a")
    monkeypatch.setattr(scratch, "_LARGE_BYTES", 0)
    monkeypatch.setattr(engine, "_SECONDS_TO_GATHER_IDLY", 0)  # One step a call.
    finished, run = [], Program.run

    def watched(*args):
        results = run(*args)
        finished.append(results[1].is_ready())
        return results

    monkeypatch.setattr(Program, "run", watched)
    assert_same(plain, convolutional(tmp_path / "b")[0], 1e-6)
    assert finished == [True] * 6


@pytest.mark.parametrize("large_bytes", [0, scratch._LARGE_BYTES])
def test_convolutions_run_many_steps_a_call_and_the_grouping_changes_no_bits(
    tmp_path, monkeypatch, large_bytes
):
    monkeypatch.setattr(scratch, "_LARGE_BYTES", large_bytes)
    counts, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *args: counts.append(len(args[3])) or run(*args))
    results = []
    for seconds in (0, 60):
        monkeypatch.setattr(engine, "_SECONDS_TO_GATHER", seconds)
        monkeypatch.setattr(engine, "_SECONDS_TO_GATHER_IDLY", seconds)
        results.append(convolutional(tmp_path / str(seconds))[0])
    assert counts == [1] * 6 + [3, 3]
    assert_same(*results, 0)
    # XLA's own gradients of a convolution are many times slower inside a loop.
    convolutional(tmp_path / "plain", fast_cpu=False)
    assert counts[8:] == [1] * 6


class Rematerializing(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, x):
        step = jax.checkpoint(lambda x, _: (jnp.tanh(x * self.linear.kernel[...]), None))
        return jax.lax.scan(step, x, length=3)[0]


@pytest.mark.parametrize("make", [lambda: Rematerializing().linear, Rematerializing])
def test_a_model_of_one_weight_trains_as_without_the_fast_forms(tmp_path, make):
    class Regression(SupSingleModelTrainer):
        def compute_loss(self):
            return ((self.output - self.ground_truth) ** 2).mean(), {}

        def compute_valid(self):
            return {}

    def trained(fast_cpu):
        x, net = np.linspace(0, 1, 8, dtype=np.float32)[:, None], Model(make())
        data = DataLoadersFactory.from_datasets((x, x / 2), batch_size=2)
        trainer = Regression(
            tmp_path / str(fast_cpu), 1, [], net, Optimizer(net.parameters(), "SGD", lr=0.1), data
        )
        trainer.fast_cpu = fast_cpu
        trainer.train()
        return weights(net)

    assert_same(trained(True), trained(False), 1e-6)


@pytest.mark.parametrize("fast_cpu", [True, False])
def test_bfloat16_trains_wide_layers_on_short_sequences(tmp_path, fast_cpu):
    def trained(precision):
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(1, 128, rngs=rngs), nnx.RNN(nnx.SimpleCell(128, 128, rngs=rngs), rngs=rngs)
        module = nnx.Sequential(lambda x: x[..., None], *layers, lambda x: x[:, -1, :3])
        options = {"precision": precision, "fast_cpu": fast_cpu, "opt": {"lr": 0.01}}
        trainer = classifier(tmp_path / precision, module=module, epochs=1, **options)
        trainer.train()
        return weights(trainer.net)

    assert_same(trained("bfloat16"), trained("float32"), 1e-3)
