import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jflaxit import Model, Optimizer
from jflaxit.dataset import DataLoadersFactory
from jflaxit.errors import HookError
from jflaxit.trainer import SupSingleModelTrainer
from tests.helpers import blobs

X = blobs(16)[0]


class ByHand(SupSingleModelTrainer):
    def train_epoch(self):
        for batch in self.datasets.loader_train:
            self.input, self.ground_truth = batch
            self.step += 1
            self.output = self.net(self.input)
            self._train_iteration(self.opt, self.compute_loss)


LOOPS = pytest.mark.parametrize("loop", [SupSingleModelTrainer, ByHand])


def regression(logdir, loop, loss_of, metric_of=None):
    class Regression(loop):
        def compute_loss(self):
            return loss_of(self.output, self.ground_truth).mean(), {}

        def compute_valid(self):
            return {"MSE": (metric_of or loss_of)(self.output, self.ground_truth).mean()}

    net, split = Model(nnx.Linear(5, 1, rngs=nnx.Rngs(0)), verbose=False), (X, X.sum(1))
    data = DataLoadersFactory.from_datasets(split, split, batch_size=8)
    return Regression(logdir, 40, None, net, Optimizer(net.parameters(), "SGD", lr=0.1), data)


def matched(output, target):
    return (output.reshape(target.shape) - target) ** 2


@pytest.mark.parametrize(
    "hooks",
    [
        [lambda output, target: (output - target) ** 2, matched],
        [lambda output, target: jnp.where(target > 0, output, -output)],
        [lambda output, target: jnp.exp(output[:, 0]) * target[:, None]],
        [matched, lambda output, target: abs(target - output)],
    ],
)
@LOOPS
def test_a_column_of_outputs_against_flat_targets_is_refused(tmp_path, loop, hooks):
    with pytest.raises(HookError, match=r"\(8, 8\): every output with every target"):
        regression(tmp_path, loop, *hooks).train()


@LOOPS
def test_matched_shapes_train_and_pairs_that_are_meant_are_let_be(tmp_path, loop):
    def pairwise(output, target):
        ranked = (output - output[:, 0]) * (target[:, None] > target)
        return ranked + output * jnp.arange(8) + (output - jnp.broadcast_to(target, (8, 8)))

    trainer = regression(tmp_path, loop, matched, pairwise)
    trainer.train()
    np.testing.assert_allclose(trainer.net.module.kernel[...], 1, atol=0.1)
