import numpy as np
import pytest
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import HookError
from jflaxit.trainer import SupSingleModelTrainer
from tests.helpers import blobs

X = blobs(16)[0]


def regression(logdir, loss_of, metric_of=None, **options):
    class Regression(SupSingleModelTrainer):
        def compute_loss(self):
            return loss_of(self.output, self.ground_truth).mean(), {}

        def compute_valid(self):
            return {"MSE": (metric_of or loss_of)(self.output, self.ground_truth).mean()}

    net, split = Model(nnx.Linear(5, 1, rngs=nnx.Rngs(0)), verbose=False), (X, X.sum(1))
    data = DataLoadersFactory.from_datasets(split, split, batch_size=8)
    return Regression(logdir, 40, None, net, Optimizer(net.parameters(), "SGD", lr=0.1), data, **options)


def matched(output, target):
    # Other shapes may still be broadcast.
    return (output.reshape(target.shape) - target) ** 2 + 0 * (output * np.ones(3)).sum(1)


@pytest.mark.parametrize(
    ("hooks", "jit"),
    [
        ([lambda output, target: (output - target) ** 2], True),
        ([lambda output, target: (output - target) ** 2], False),
        ([matched, lambda output, target: abs(target - output)], True),
    ],
)
def test_a_column_of_outputs_against_flat_targets_is_refused(tmp_path, hooks, jit):
    with pytest.raises(HookError, match=r"\(8, 8\): every output with every target"):
        regression(tmp_path, *hooks, jit=jit).train()


def test_matched_shapes_train_and_pairs_can_be_asked_for(tmp_path, recwarn):
    trainer = regression(tmp_path, matched, lambda output, target: output - target[None])
    trainer.train()
    np.testing.assert_allclose(trainer.net.module.kernel[...], 1, atol=0.1)
    assert not [each for each in recwarn if "promotion" in str(each.message)]
