import errno
import math
import os
import shutil
import signal
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jflaxit.checkpoint import Snapshot, Store
from jflaxit.checkpoint.values import decode, encode
from jflaxit.dataset import DataLoader, DataLoadersFactory
from jflaxit.errors import CheckpointError, ConfigError, DivergedError, LogdirError
from tests.helpers import (
    Classifier,
    Net,
    PlainLoop,
    assert_same,
    blobs,
    classifier,
    cross_entropy,
    ctrl_c_at,
    read_csv,
    weights,
)

FIXTURES = Path(__file__).parent / "format_1"


def names(logdir):
    return Store(logdir / "checkpoint").names()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stateful(base):
    class Stateful(base):
        def train_epoch(self):
            self.weight *= 0.9
            self.flip = not self.flip
            self.meter.draws.append(self.generator.random())
            if self.current_epoch == 2:
                self.net.module.drop.rate = 0.1
            super().train_epoch()

        def compute_loss(self):
            self.count += 1
            loss = 0.7 * self.weight * cross_entropy(self.output, self.labels)
            return loss, {"CEP": loss, "count": self.count, "flip": self.flip}

    return Stateful


def full(logdir, epochs, base=Classifier, augment=None, **options):
    data = DataLoadersFactory.from_datasets(blobs(40), blobs(8, 1), batch_size=8, augment=augment)
    opt = {"optimizer": "Adam", "lr": 0.02, "lr_decay": 0.5, "decay_position": 2, "ema": 0.9, "accumulate": 3}
    trainer = classifier(logdir, stateful(base), epochs, Net(layered=True), data, opt, **options)
    trainer.weight, trainer.flip, trainer.count = 1.0, False, 0
    trainer.meter, trainer.generator = types.SimpleNamespace(draws=[]), np.random.default_rng(0)
    return trainer


def outcome(trainer):
    tables = {
        name: (Path(trainer.logdir) / name).read_text() for name in ("Train.csv", "Valid.csv", "opt.csv")
    }
    moments = [leaf.tolist() for leaf in jax.tree.leaves(trainer.opt.state.value)]
    bits = {name: value.tolist() for name, value in weights(trainer.net).items()}
    return tables, moments, bits, trainer.history, trainer.opt.lr, trainer.meter.draws, trainer.best


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    trainer = full(tmp_path_factory.mktemp("whole"), 4)
    trainer.train()
    return outcome(trainer)


def test_two_and_two_epochs_are_four_to_the_bit(tmp_path, uninterrupted):
    full(tmp_path, 2).train()
    trainer = full(tmp_path, 4)
    trainer.train(resume=True)
    assert outcome(trainer) == uninterrupted


@pytest.mark.parametrize("is_new_trainer", [True, False])
def test_ctrl_c_in_mid_epoch_saves_and_the_run_goes_on_to_the_bit(tmp_path, uninterrupted, is_new_trainer):
    trainer = full(tmp_path, 4, augment=ctrl_c_at(7))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert names(tmp_path)[-1] == "step-00000007-epochs-0001"
    assert np.isfinite(trainer.net.module.head(jnp.ones(8))).all()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    trainer = full(tmp_path, 4) if is_new_trainer else trainer
    trainer.train(resume=is_new_trainer)
    assert outcome(trainer) == uninterrupted


@pytest.mark.extended
def test_a_plain_loop_resumes_from_its_last_whole_epoch(tmp_path):
    whole = full(tmp_path / "whole", 3, PlainLoop)
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        full(tmp_path / "cut", 3, PlainLoop, augment=ctrl_c_at(8)).train()
    assert names(tmp_path / "cut") == ["step-00000005-epochs-0001"]
    assert (tmp_path / "cut" / "checkpoint" / "Weights_net_interrupted.safetensors").exists()
    trainer = full(tmp_path / "cut", 3, PlainLoop)
    trainer.train(resume=True)
    assert outcome(trainer) == outcome(whole)


def test_edits_after_ctrl_c_or_divergence_are_kept_and_no_stage_is_applied_twice(tmp_path):
    data = DataLoadersFactory.from_datasets(blobs(), batch_size=8, augment=ctrl_c_at(1))
    trainer = classifier(tmp_path / "a", data=data)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.opt.lr = 0
    trainer.net.module.head.bias[...] = jnp.ones(3)
    trainer.train()
    assert trainer.step == 6 and (trainer.net.module.head.bias[...] == 1).all()

    class Fragile(Classifier):
        def compute_loss(self):
            return cross_entropy(self.output, self.labels) / (self.opt.lr < 1), {}

        def _check_point(self):
            assert failures.pop() == 0

    trainer = classifier(tmp_path / "b", Fragile, opt={"lr": 2, "lr_decay": 0.5})
    failures = [0, 0, 1]
    with pytest.raises(DivergedError):
        trainer.train()
    trainer.opt.lr = 0.4
    with pytest.raises(AssertionError):
        trainer.train()
    trainer.train()
    assert trainer.opt.lr == 0.1
    assert list(read_csv(tmp_path / "b" / "Train.csv")["step"]) == [1, 2, 3, 4, 5, 6]


def test_a_declared_object_is_saved_through_its_state_dict(tmp_path):
    trainers = [classifier(tmp_path, checkpoint_attributes=("extra",)) for _ in range(2)]
    for seed, trainer in enumerate(trainers):
        trainer.extra = {"loader": DataLoader(blobs(), seed=7 * seed)}
        trainer.train(resume=True)
    assert trainers[1].extra["loader"].seed == 0


def test_another_batch_size_is_refused_only_in_mid_epoch(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        full(tmp_path, 1, augment=ctrl_c_at(2)).train()
    trainer = full(tmp_path, 1)
    trainer.datasets.batch_size = 4
    with pytest.raises(CheckpointError, match="middle of an epoch"):
        trainer.train(resume=True)


def test_a_crash_keeps_the_last_whole_epoch(tmp_path):
    class Crashes(Classifier):
        def _record_configs(self):
            assert self.current_epoch < 3

    with pytest.raises(AssertionError):
        classifier(tmp_path, Crashes, epochs=5).train()
    assert names(tmp_path) == ["step-00000006-epochs-0002"]


def test_a_run_that_fails_before_its_first_step_leaves_the_logdir_free(tmp_path):
    with pytest.raises(ConfigError):
        classifier(tmp_path, module=Net(classes=2)).train()
    assert classifier(tmp_path, epochs=1).train()["Train"]["CEP"]


def test_a_new_rate_in_the_program_scales_the_saved_one(tmp_path):
    classifier(tmp_path, opt={"lr": 0.8, "lr_decay": 0.5}).train()
    trainer = classifier(tmp_path, opt={"lr": 0.08, "lr_decay": 0.5})
    trainer.train(resume=True)
    assert trainer.opt.lr == pytest.approx(0.02)


@pytest.fixture(scope="module")
def three_saves(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("saves")
    trainer = classifier(logdir, epochs=0)
    for trainer.nepochs in range(1, 6):
        trainer.train()
    return logdir


@pytest.fixture
def logdir(three_saves, tmp_path):
    return Path(shutil.copytree(three_saves, tmp_path / "log"))


def test_the_last_three_are_kept(logdir):
    assert names(logdir) == [f"step-{3 * n:08d}-epochs-{n:04d}" for n in (3, 4, 5)]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["run/metadata", "arrays/**/d/*"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(logdir, capsys, damage, pattern):
    log = (logdir / "Train.csv").read_bytes()
    for path in (logdir / "checkpoint" / names(logdir)[-1]).glob(pattern):
        damage(path)
    trainer = classifier(logdir, epochs=4)
    trainer.train(resume=True)
    assert "epochs-0005 is damaged" in capsys.readouterr().err
    assert trainer.step == 12 and log.splitlines()[:13] == (logdir / "Train.csv").read_bytes().splitlines()


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_over(logdir):
    for path in logdir.glob("checkpoint/*/run/metadata"):
        path.write_text("{")
    before = contents(logdir)
    with pytest.raises(CheckpointError, match="overwrite=True"):
        classifier(logdir).train(resume=True)
    assert contents(logdir) == before


def test_a_later_format_is_refused_and_left_alone(logdir):
    path = logdir / "checkpoint" / names(logdir)[-1] / "run" / "metadata"
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        classifier(logdir).train(resume=True)
    assert path.exists()


@pytest.mark.parametrize(("saved", "built"), [(2, 3), (3, 2)])
def test_a_checkpoint_of_other_layers_names_them_and_changes_nothing(tmp_path, saved, built):
    def deep(layers):
        return classifier(
            tmp_path, module=nnx.Sequential(*(Net(classes=5, seed=layers) for _ in range(layers)))
        )

    deep(saved).train()
    trainer, files = deep(built), contents(tmp_path)
    before = weights(trainer.net)
    with pytest.raises(CheckpointError, match=r"net/weights/layers\.2\.head\.kernel"):
        trainer.train(resume=True)
    assert_same(before, weights(trainer.net))
    assert contents(tmp_path) == files and trainer.step == 0


def test_a_full_disk_at_the_last_save_raises_and_the_earlier_checkpoint_loads(logdir, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setattr(os, "fsync", no_space)
        classifier(logdir, epochs=6).train(resume=True)
    assert names(logdir)[-1].endswith("0005") and not list(logdir.glob("checkpoint/*unfinished*"))
    assert len(classifier(logdir, epochs=6).train(resume=True)["Train"]["CEP"]) == 6


def test_a_failing_event_file_is_an_error(tmp_path):
    class Sabotaged(Classifier):
        def _change_lr(self):
            (events,) = tmp_path.glob("events.*")
            events.unlink()
            events.mkdir()

    with pytest.raises(OSError, match="events"):
        classifier(tmp_path, Sabotaged).train()


def test_a_periodic_and_the_final_save_at_one_step_are_one(tmp_path, monkeypatch):
    written, write = [], Store.write
    monkeypatch.setattr(Store, "write", lambda *args: written.append(args[1]) or write(*args))
    trainer = classifier(tmp_path, save_every=0, valid=True)
    trainer.net.check_point_pos = 2
    trainer.train()
    assert written[-1] == "step-00000006-epochs-0002" and len(written) == len(set(written))


def test_checkpoints_at_check_point_pos_are_kept_with_their_weights(tmp_path):
    trainer = classifier(tmp_path, epochs=2, keep_last=1)
    trainer.net.check_point_pos = [2]
    trainer.train()
    second = weights(trainer.net)
    for trainer.nepochs in (3, 4):
        trainer.train()
    assert [name[-4:] for name in names(tmp_path)] == ["0002", "0004"]
    trainer.net.load_point("net", 2, tmp_path)
    assert_same(second, weights(trainer.net))


def test_another_runs_logdir_is_refused_and_overwrite_spares_other_files(logdir):
    mine = [logdir / "notes.csv", logdir / "checkpoint" / "mine.safetensors"]
    for path in mine:
        path.write_text("mine")
    before = contents(logdir)
    trainer = classifier(logdir, epochs=1, valid=True)
    trainer.watcher.text("note", "from the constructor")
    assert trainer.valid_epoch()["CEP"] > 0
    with pytest.raises(LogdirError, match=r"resume=True.*overwrite=True"):
        trainer.train()
    assert contents(logdir) == before
    trainer.train(overwrite=True)
    assert list(read_csv(logdir / "Train.csv")["step"]) == [1, 2, 3] and len(names(logdir)) == 1
    assert all(path.read_text() == "mine" for path in mine)


def test_two_live_runs_cannot_share_a_logdir(tmp_path):
    class Intruded(Classifier):
        def test(self):
            for options in ({"resume": True}, {"overwrite": True}):
                with pytest.raises(LogdirError, match="right now"):
                    classifier(tmp_path).train(**options)
            self.was_tested = True

    trainer = classifier(tmp_path, Intruded)
    trainer.train()
    assert trainer.was_tested and len(read_csv(tmp_path / "Train.csv")["step"]) == 6


def scripted(logdir, scores, epochs, **options):
    class Scripted(Classifier):
        def valid_epoch(self):
            return {"other": 0, "score": scores[self.current_epoch - 1]}

    return classifier(logdir, Scripted, epochs, **{"monitor": "score", "monitor_mode": "min"} | options)


def test_the_best_survives_nan_resume_and_pruning(tmp_path):
    scores = [math.nan, 0.5, 0.9, 0.8]
    first = scripted(tmp_path, scores, 2, keep_last=1)
    first.train()
    second = scripted(tmp_path, scores, 4, keep_last=1)
    second.train(resume=True)
    assert (second.best.score, second.best.epoch) == (0.5, 2)
    for trainer in (second, classifier(tmp_path)):
        trainer.load_best()
        assert_same(weights(first.net), weights(trainer.net))


def test_early_stopping_counts_across_a_resume(tmp_path):
    scores = [3, 2, 2.5, 1.95, 2.2, 0, 0]
    scripted(tmp_path, scores, 3, patience=3, min_delta=0.1).train()
    for _ in range(2):
        trainer = scripted(tmp_path, scores, 7, patience=3, min_delta=0.1)
        assert trainer.train(resume=True)["Valid"]["score"] == scores[:5]
    assert trainer.best.epoch == 4


def test_the_default_monitor_is_the_first_metric_with_a_known_direction(tmp_path):
    trainer = classifier(tmp_path, valid=True, epochs=3)
    accuracies = trainer.train()["Valid"]["ACC"]
    assert (trainer.best.metric, trainer.best.epoch) == ("ACC", 1 + np.argmax(accuracies))


def test_a_monitor_that_is_unclear_or_missing_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="monitor_mode"):
        scripted(tmp_path, [1], 1, monitor_mode=None)
    with pytest.raises(ConfigError, match=r"\['other', 'score'\]"):
        scripted(tmp_path, [1], 1, monitor="scroe").train()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: jnp.where(t.step == 8, jnp.inf, 0), "inf at step 8"),
        (
            lambda t: jnp.sqrt(jnp.where(t.step == 9, 0, 1) * (t.output**2).sum()),
            "NaN or infinite after step 9",
        ),
    ],
)
def test_divergence_stops_the_run_and_no_checkpoint_holds_it(tmp_path, spoil, message):
    class Diverges(Classifier):
        def compute_loss(self):
            return cross_entropy(self.output, self.labels) + spoil(self), {}

    with pytest.raises(DivergedError, match=message):
        classifier(tmp_path, Diverges, epochs=3, keep_last=1).train()
    assert names(tmp_path) == ["step-00000006-epochs-0002"]
    trainer = classifier(tmp_path, epochs=3)
    trainer.train(resume=True)
    assert all(np.isfinite(value).all() for value in weights(trainer.net).values())


def test_a_declared_attribute_that_cannot_be_saved_fails_before_training(tmp_path):
    trainer = classifier(tmp_path, checkpoint_attributes=("hook",))
    trainer.hook = lambda: None
    with pytest.raises(ConfigError, match="'hook', which cannot be saved"):
        trainer.train()
    assert trainer.step == 0


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
VALUES = st.recursive(
    LEAVES | st.integers(0, 3).map(np.arange) | st.floats(width=32).map(np.float32),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=6,
)


@given(st.lists(VALUES, min_size=2, max_size=2))
def test_any_plain_value_comes_back_from_disk_over_any_other(tmp_path_factory, values):
    arrays, store = [], Store(tmp_path_factory.mktemp("store"))
    expected, state = repr(values[0]), {"value": encode(values[0], arrays)}
    store.write("x", Snapshot({f"a/{n}.": array for n, array in enumerate([*arrays, np.ones(1)])}, state))
    loaded = store.read("x")
    assert repr(decode(loaded.state["value"], list(loaded.arrays.values()), values[1])) == expected


def test_files_of_format_1_still_open(tmp_path):
    """Written by `full(logdir, 2).train()` and `save_weights`. Once released, they must never change."""
    shutil.copytree(FIXTURES / "run", tmp_path / "run")
    trainer = full(tmp_path / "run", 2)
    history = trainer.train(resume=True)
    assert (trainer.step, trainer.count, trainer.opt.lr, trainer.weight) == (10, 10, 0.01, 0.81)
    assert trainer.net.module.drop.rate == 0.1 and int(trainer.opt.state.value["updates"]) == 3
    assert trainer.valid_epoch()["CEP"] == pytest.approx(history["Valid"]["CEP"][-1], abs=1e-5)

    loaded = full(tmp_path / "other", 0)
    loaded.net.load_weights(FIXTURES / "weights.safetensors")
    assert loaded.valid_epoch()["CEP"] == pytest.approx(history["Valid"]["CEP"][-1], abs=1e-5)
    trainer.nepochs = 3
    assert len(trainer.train()["Train"]["CEP"]) == 3


def test_a_save_that_failed_is_made_by_the_next_train(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = classifier(tmp_path, valid=True)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="No space left"):
        patch.setattr(os, "fsync", no_space)
        trainer.train()
    trainer.train()
    assert names(tmp_path)[-1] == "step-00000006-epochs-0002" and trainer.best.checkpoint in names(tmp_path)


def test_a_shortage_of_memory_does_not_pass_for_damage(logdir, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr("jflaxit.checkpoint.store._verified", no_memory)
    with pytest.raises(MemoryError):
        classifier(logdir, epochs=6).train(resume=True)


def test_a_changed_batch_size_and_large_state_changed_in_place_survive_a_resume(tmp_path):
    class Growing(Classifier):
        def _change_lr(self):
            self.bank[-1] += 1
            self.ring[0] += 1
            if self.current_epoch == 1:
                self.datasets.batch_size = 4

    def build(augment=None):
        trainer = classifier(
            tmp_path, Growing, 3, data=DataLoadersFactory.from_datasets(blobs(), batch_size=8)
        )
        trainer.bank, trainer.ring, trainer.datasets.augment = np.zeros(200_000), [0] * 20_000, augment
        return trainer

    with pytest.raises(KeyboardInterrupt):
        build(ctrl_c_at(5)).train()
    assert not names(tmp_path)[-1].startswith("step-00000003") and names(tmp_path)[-1].endswith("0001")
    trainer = build()
    trainer.train(resume=True)
    assert (trainer.step, trainer.bank[-1], trainer.ring[0]) == (3 + 6 + 6, 3, 3)


def test_an_error_in_a_plain_loop_keeps_the_weights_of_that_moment(tmp_path):
    def fail_at_the_third(batch, key):
        return batch if trainer.step < 2 else 1 / 0

    data = DataLoadersFactory.from_datasets(blobs(), batch_size=8, augment=fail_at_the_third)
    trainer = classifier(tmp_path, PlainLoop, data=data)
    with pytest.raises(ZeroDivisionError, match="weights of step 2"):
        trainer.train()
    other = classifier(tmp_path / "other")
    other.net.load_weights(tmp_path / "checkpoint" / "Weights_net_interrupted.safetensors")
    assert_same(weights(trainer.net), weights(other.net))


def test_what_would_not_start_again_or_skip_ahead_is_refused(tmp_path):
    trainer = classifier(tmp_path, epochs=1)
    trainer.train()
    with pytest.raises(ConfigError, match="anew"):
        trainer.train(overwrite=True)
    trainer.start_epoch = 3
    with pytest.raises(ConfigError, match="resume=True"):
        trainer.train()


def test_a_check_point_of_the_users_own_is_not_in_the_runs_way(tmp_path):
    class Saves(Classifier):
        def _change_lr(self):
            self.net.check_point("net", self.current_epoch, self.logdir)

    trainer = classifier(tmp_path, Saves)
    trainer.net.check_point_pos = 2
    trainer.train()
    trainer.net.load_point("net", 1, tmp_path)
    with pytest.raises(FileNotFoundError, match="check_point_pos"):
        trainer.net.load_point("net", 3, tmp_path)


def test_an_optimizer_that_holds_a_random_key_resumes_exactly(tmp_path):
    def noisy(learning_rate):
        return optax.chain(optax.add_noise(0.01, 0.5, key=jax.random.key(0)), optax.sgd(learning_rate))

    whole, first, second = (
        classifier(tmp_path / name, epochs=epochs, opt={"optimizer": noisy})
        for name, epochs in (("whole", 2), ("parts", 1), ("parts", 2))
    )
    whole.train(), first.train(), second.train(resume=True)
    assert_same(weights(whole.net), weights(second.net))


class Fading:
    def __init__(self):
        self.scale = 1.0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return blobs(16)[0][index] * self.scale, index % 3


class Continual(Classifier):
    """Holds Flax's own kinds of state, and changes its dataset."""

    def __init__(self, *args):
        super().__init__(*args)
        self.anchor, self.target, self.noise = None, nnx.clone(self.net.module.head), nnx.Rngs(1)
        self.shift = jnp.zeros(3)

    def compute_loss(self):
        loss = cross_entropy(self.output + self.shift + self.target(jnp.ones(8)), self.labels)
        if self.anchor is not None:
            gaps = jax.tree.map(jnp.subtract, self.anchor, nnx.state(self.net.module, nnx.Param))
            loss += sum((gap**2).sum() for gap in jax.tree.leaves(gaps))
        return loss, {"CEP": loss}

    def _change_lr(self):
        self.anchor = nnx.state(nnx.clone(self.net.module), nnx.Param)
        nnx.update(self.target, nnx.state(self.net.module.head))
        self.shift = jax.random.normal(self.noise(), (3,))
        self.datasets.dataset_train.dataset.scale *= 0.5


def test_flax_objects_and_a_datasets_own_settings_are_resumed(tmp_path, recwarn):
    def run(name, epochs):
        data = DataLoadersFactory.from_datasets(Fading(), batch_size=4, valid_size=0.25, num_workers=0)
        return classifier(tmp_path / name, Continual, epochs, data=data).train(resume=True)

    run("parts", 2)
    assert run("parts", 4) == run("whole", 4)
    assert not [each for each in recwarn if "cannot hold" in str(each.message)]


def test_the_settings_of_a_replaced_dataset_do_not_go_to_the_one_that_it_replaced(tmp_path):
    class Replacing(Classifier):
        def _change_lr(self):
            self.datasets.dataset_train = Fading()
            self.datasets.dataset_train.scale = 3.0

    def run():
        data = DataLoadersFactory.from_datasets(Fading(), num_workers=0)
        classifier(tmp_path, Replacing, data=data).train(resume=True)
        return data.dataset_train.scale

    assert run() == 3
    with pytest.warns(match=r"changed self.datasets.dataset_train, which"):
        assert run() == 1
