"""Users' code that has deferred annotations, lazy imports or frozen dicts."""

import sys
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np
import optax
import pytest

from jflaxit import DataLoader, Model, Predictor
from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import HookError
from jflaxit.language import frozendict
from jflaxit.parallel import SupParallelTrainer
from jflaxit.parallel.identity import digest
from tests.helpers import Classifier, Net, assert_same, blobs, classifier, weights

if TYPE_CHECKING:
    from jax import Array

since_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def script(source):
    """The globals of a user's script, whose functions and classes no other process can import."""
    names = {"__name__": "__main__", "Classifier": Classifier}
    exec(source, names)
    return names


def test_annotations_may_name_what_only_a_type_checker_imports(tmp_path):
    def descent(learning_rate: Array):
        return optax.sgd(learning_rate)

    annotated, named = classifier(tmp_path / "a", opt={"optimizer": descent}), classifier(tmp_path / "b")
    annotated.train(), named.train()
    assert_same(weights(annotated.net), weights(named.net), 1e-6)


def test_a_script_with_such_annotations_runs_in_other_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """import dataclasses
@dataclasses.dataclass
class Config:
    rate: Unknown
    def doubled(self) -> Unknown:
        return 2 * self.rate
def run(params: Unknown):
    return {"rate": Config(params["x"]).doubled()}
"""
    assert SupParallelTrainer([{"task_id": 1, "x": 4}], script(source)["run"]).train()[0]["rate"] == 8


def test_the_digest_of_an_annotated_class_does_not_depend_on_its_line():
    source = "class Trainer(Classifier):\n    depth: int = 2"
    first, moved, edited = (script(each)["Trainer"] for each in (source, "\n" + source, source + "0"))
    assert digest(first) == digest(moved) != digest(edited)


@since_3_15
@pytest.mark.parametrize(
    ("line", "weight"),
    [
        ("lazy from settings import now", "now['weight']"),
        ("lazy import settings", "settings.later['weight']"),
    ],
)
def test_a_step_sees_changes_to_what_was_imported_lazily(tmp_path, monkeypatch, line, weight):
    (tmp_path / "settings.py").write_text(
        "lazy from inner import loss as later\nfrom inner import loss as now"
    )
    (tmp_path / "inner.py").write_text("loss = {'weight': 1.0}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("settings", "inner"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    source = f"""{line}
lazy import not_installed
class Weighted(Classifier):
    def compute_loss(self):
        loss, metrics = super().compute_loss()
        return loss * ({weight} if self.seed == 0 else not_installed.weight), metrics
"""
    trainer = classifier(tmp_path / "log", script(source)["Weighted"])
    start = weights(trainer.net)
    trainer.train_epoch()
    trained = weights(trainer.net)
    sys.modules["inner"].loss["weight"] = 0.0
    trainer.train_epoch()
    assert not np.array_equal(start["0.head.bias"], trained["0.head.bias"])
    assert_same(weights(trainer.net), trained)


@since_3_15
def test_a_hook_may_not_draw_from_a_generator_that_was_imported_lazily(tmp_path):
    source = """lazy import random
class Noisy(Classifier):
    def compute_loss(self):
        return super().compute_loss()[0] * random.random(), {}
"""
    with pytest.raises(HookError, match="draws from random"):
        classifier(tmp_path, script(source)["Noisy"]).train()


@since_3_15
def test_a_script_with_lazy_imports_runs_in_other_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """lazy import os
lazy import xml.dom
lazy import not_installed
lazy from math import sqrt
class Samples:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return os.getpid()
def run(params):
    if "online" in params:
        not_installed.log(params)
    return {"root": sqrt(params["x"]), "code": xml.dom.INDEX_SIZE_ERR}
"""
    readers = np.concatenate(list(DataLoader(script(source)["Samples"](), batch_size=2, num_workers=1)))
    assert len(readers) == 4 and script(source)["Samples"]()[0] not in readers
    (row,) = SupParallelTrainer([{"task_id": 1, "x": 9}], script(source)["run"]).train()
    assert (row["root"], row["code"]) == (3, 1)


@pytest.mark.parametrize("frozen", [MappingProxyType, pytest.param(frozendict, marks=since_3_15)])
def test_a_step_sees_changes_inside_a_frozen_dict(tmp_path, frozen):
    class Weighted(Classifier):
        def compute_loss(self):
            loss, metrics = super().compute_loss()
            return loss * self.options["weights"][0], metrics

    trainer = classifier(tmp_path, Weighted)
    trainer.options = options = frozen({"weights": [1.0], "array": trainer.net(blobs()[0])})
    trainer.train_epoch()
    trained = weights(trainer.net)
    trainer.options["weights"][0] = 0.0
    trainer.train_epoch()
    assert_same(weights(trainer.net), trained)
    assert trainer.options is options


@since_3_15
def test_models_and_totals_in_a_frozendict_are_resumed(tmp_path):
    class Counting(Classifier):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.others = frozendict(norm=Model(Net(layered=True), verbose=False))
            self.totals = frozendict(loss=np.float32(0))

        def compute_loss(self):
            loss, metrics = super().compute_loss()
            if self.net.training:
                self.totals = frozendict(loss=self.totals["loss"] + self.others["norm"](self.input).sum())
            return loss, metrics

    whole, resumed = classifier(tmp_path / "whole", Counting), classifier(tmp_path / "parts", Counting)
    whole.train()
    classifier(tmp_path / "parts", Counting, epochs=1).train()
    resumed.train(resume=True)
    assert type(resumed.totals) is frozendict and resumed.totals == whole.totals != {"loss": 0}
    assert_same(weights(resumed.others["norm"]), weights(whole.others["norm"]))


@since_3_15
def test_data_in_a_frozendict_is_trained_on_and_predicted_as_in_a_dict(tmp_path):
    class ByName(Classifier):
        def get_data_from_batch(self, batch, device):
            return super().get_data_from_batch((batch["x"], batch["label"]), device)

    x, y = blobs()
    results = []
    for kind in (dict, frozendict):
        data = DataLoadersFactory.from_datasets(kind(x=x, label=y), batch_size=8)
        trainer = classifier(tmp_path / kind.__name__, ByName, data=data)
        trainer.train()
        results += [trainer.predict(kind(x=x)), Predictor(tmp_path / kind.__name__)(kind(x=x))]
    np.testing.assert_allclose(results, [results[0]] * 4, atol=1e-6)
