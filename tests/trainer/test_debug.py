import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import ConfigError
from tests.helpers import (
    Classifier,
    Net,
    PlainLoop,
    assert_same,
    blobs,
    classifier,
    cross_entropy,
    gan,
    weights,
)


def data(train=None, valid=None):
    return DataLoadersFactory.from_datasets(train or blobs(200), valid or blobs(20, 1), batch_size=8)


def only_finding(trainer):
    report = trainer.debug()
    assert not report and len(report.findings) == 1, report
    return report.findings[0]


class Decaying(Classifier):
    def train_epoch(self):
        self.weight *= 0.5
        self.seen.append(self.current_epoch)
        super().train_epoch()

    def compute_loss(self):
        return self.weight * cross_entropy(self.output, self.labels), {"weight": self.weight}


def healthy(logdir):
    opt = {"optimizer": "Adam", "lr": 0.01, "lr_decay": 0.5, "ema": 0.9}
    trainer = classifier(logdir, Decaying, module=Net(layered=True), data=data(), opt=opt, epochs=1)
    trainer.weight, trainer.seen = 1.0, []
    return trainer


def test_a_healthy_trainer_gets_a_clean_report_and_trials_change_nothing(tmp_path, capsys):
    tried, untouched = healthy(tmp_path / "a"), healthy(tmp_path / "b")
    assert tried.debug() and "nothing was found" in capsys.readouterr().out
    assert not (tmp_path / "a").exists()
    for trainer in (tried, untouched):
        trainer.train()
        trainer.nepochs = 2
    tried.find_lr(steps=12)
    assert tried.train() == untouched.train() and tried.seen == [1, 2]
    assert_same(weights(tried.net), weights(untouched.net))
    for name in ("Train.csv", "Valid.csv", "opt.csv"):
        assert (tmp_path / "a" / name).read_text() == (tmp_path / "b" / name).read_text()


@pytest.mark.extended
def test_other_kinds_of_healthy_trainer_get_clean_reports(tmp_path):
    for trainer in (
        gan(tmp_path, d_turn=2),
        classifier(tmp_path, PlainLoop),
        classifier(tmp_path, jit=False),
    ):
        report = trainer.debug()
        assert report, report


def test_a_generator_loses_no_sample_to_debug(tmp_path):
    samples = iter(list(zip(*blobs(400), strict=True)))
    trainer = classifier(tmp_path, data=DataLoadersFactory.from_datasets(samples, batch_size=8), epochs=1)
    assert trainer.debug()
    trainer.train()
    assert trainer.step == 50


def test_a_failing_stage_is_named_with_its_line(tmp_path):
    class Broken(Classifier):
        def test(self):
            return {}["missing"]

    kind, message = only_finding(classifier(tmp_path, Broken))
    assert kind == "error" and "test raised KeyError at" in message and "test_debug.py" in message


def test_parameters_without_a_gradient_are_named(tmp_path):
    class Detached(Net):
        def __call__(self, x):
            return self.head(jax.lax.stop_gradient(self.features(x)))

    kind, message = only_finding(classifier(tmp_path, module=Detached()))
    assert kind == "gradient" and "net.body.bias, net.body.kernel." in message


class Root(nnx.Module):
    def __call__(self, x):
        return jnp.sqrt(x)


@pytest.mark.parametrize("cls", [Classifier, PlainLoop])
def test_the_first_layer_that_gives_nan_is_named(tmp_path, cls):
    module = nnx.Sequential(Net(classes=5), Root(), Net(seed=1))
    kind, message = only_finding(classifier(tmp_path, cls, module=module))
    assert kind == "nan" and "step 1, net.layers.1 is the first" in message and "from finite input" in message


@pytest.mark.parametrize(
    ("loss", "text"),
    [
        (lambda out: jnp.log(out).mean(), "in the hook"),
        (lambda out: jnp.sqrt(0 * out).sum(), "gradient of net."),
    ],
)
def test_nan_from_the_hook_or_in_the_gradient_is_told_apart(tmp_path, loss, text):
    cls = type("Broken", (Classifier,), {"compute_loss": lambda self: (loss(self.output), {})})
    kind, message = only_finding(classifier(tmp_path, cls))
    assert kind == "nan" and text in message


def test_recompilation_is_reported_with_its_cause(tmp_path):
    class Growing(Classifier):
        def train_epoch(self):
            self.settings["rows"] += 1
            super().train_epoch()

        def compute_loss(self):
            rows = self.settings["rows"]
            return cross_entropy(self.output[:rows], self.labels[:rows]), {}

    trainer = classifier(tmp_path, Growing)
    trainer.settings = {"rows": 2}
    kind, message = only_finding(trainer)
    assert kind == "recompilation" and "self.settings['rows'] changes" in message
    assert trainer.settings == {"rows": 2}


def test_batches_of_many_shapes_are_reported(tmp_path):
    ragged = data()
    ragged.loader_train = [blobs(size, size) for size in (8, 8, 8, 5, 6, 7)]
    kind, message = only_finding(classifier(tmp_path, data=ragged))
    assert kind == "recompilation" and "4 different shapes" in message


def test_a_bad_label_is_found_beyond_the_batches_that_are_trained_on(tmp_path):
    x, y = blobs(800)
    y[555] = 3
    kind, message = only_finding(classifier(tmp_path, data=data((x, y))))
    assert kind == "labels" and "training data, the label 3" in message
    assert "have the label 0" in only_finding(classifier(tmp_path, data=data((x, 0 * y)))).message


def test_unscaled_inputs_are_reported(tmp_path):
    x, y = blobs(200)
    report = classifier(tmp_path, data=data((x * [1, 1, 1, 1, 200], y))).debug()
    assert [kind for kind, _ in report.findings] == ["scale"] and "net.body gets inputs" in str(report)


def test_samples_in_both_splits_are_counted(tmp_path):
    (x, y), (other, labels) = blobs(200), blobs(20, 1)
    other[:3] = x[[5, 77, 199]]
    kind, message = only_finding(classifier(tmp_path, data=data((x, y), (other, labels))))
    assert kind == "overlap" and message.startswith("3 of the 20 validation samples")


def test_the_rate_finder_finds_where_gradient_descent_turns_unstable(tmp_path):
    class Quadratic(Classifier):
        def compute_loss(self):
            # The curvature is 20, so descent diverges above a rate of 2 / 20.
            return 10 * sum((weight**2).sum() for weight in self.net.parameters()) + 1, {}

    curve = classifier(tmp_path / "log", Quadratic).find_lr(start=1e-5, end=1e3)
    assert curve.rates[0] == pytest.approx(1e-5) and (np.diff(curve.rates) > 0).all()
    assert 0.001 < curve.suggestion < 0.02 and 0.1 < curve.rates[-1] < 10
    curve.plot(tmp_path / "curve.png")
    assert len(Image.open(tmp_path / "curve.png").getcolors(10_000)) > 2
    assert not (tmp_path / "log").exists()


def test_the_rate_finder_asks_which_optimizer(tmp_path):
    with pytest.raises(ConfigError, match="optG, optD"):
        gan(tmp_path).find_lr()


def test_the_rate_finder_covers_its_range_for_an_optimizer_that_skips_steps(tmp_path):
    trainer = gan(tmp_path, d_turn=3)
    rates = trainer.find_lr(trainer.optG, start=1e-6, end=1e-4, steps=12).rates
    assert len(rates) == 12 and rates[-1] == pytest.approx(1e-4)


def test_one_feature_is_not_overlooked_beside_one_hot_labels(tmp_path):
    train, valid = ((x[:, :1], np.eye(3)[y]) for x, y in (blobs(200), blobs(20, 1)))
    report = classifier(tmp_path, module=nnx.Linear(1, 3, rngs=nnx.Rngs(0)), data=data(train, valid)).debug()
    assert "overlap" not in dict(report.findings)
