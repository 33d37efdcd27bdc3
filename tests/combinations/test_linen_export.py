import numpy as np
from flax.traverse_util import unflatten_dict

from jflaxit import Predictor
from tests.combinations.runs import Case, LinenNet, build, images, state

INPUTS = images(5, 2)[0]


def as_linen_computes(arrays, params):
    def tree(prefix):
        named = {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
        return unflatten_dict(named, sep=".")

    variables = {"params": tree(f"net/{params}/"), "batch_stats": tree("net/weights/")}
    return LinenNet((3,)).apply(variables, INPUTS, train=False)


def test_the_predictor_of_a_linen_run_has_the_averages_and_statistics_of_the_last_or_best_epoch(tmp_path):
    # With the worst loss as the best score, the best epoch is the first.
    trainer = build(Case(module="linen", ema=0.8), tmp_path, epochs=1, monitor="CEP", monitor_mode="max")
    trainer.train()
    first = state(trainer)
    trainer.nepochs = 3
    trainer.train()
    last = state(trainer)
    outputs = Predictor(tmp_path)(INPUTS)
    np.testing.assert_allclose(outputs, as_linen_computes(last, "averages"), atol=1e-5)
    assert abs(outputs - as_linen_computes(last, "weights")).max() > 0.01

    trainer.load_best()
    best = Predictor(trainer.export(tmp_path / "best.safetensors"))(INPUTS)
    np.testing.assert_allclose(best, as_linen_computes(first, "averages"), atol=1e-5)
    assert abs(best - outputs).max() > 0.01
