import numpy as np
from flax import nnx

from jflaxit import Model
from jflaxit.models import TableNet, build
from tests.helpers import assert_same, weights


def test_a_built_network_has_the_weights_of_one_made_directly():
    direct = TableNet(5, 2, rngs=nnx.Rngs(3))
    assert_same(weights(Model(direct)), weights(Model(build(TableNet, 5, 2, seed=3))), 1e-6)


def test_dropout_leaves_the_mean_output_of_a_table_net_as_it_is():
    net, row = build(TableNet, 2, 1), np.ones((1, 2), np.float32)
    net.head.kernel[...] = abs(net.head.kernel[...])  # So that the units' shifts do not cancel.
    in_training = net(row.repeat(4000, 0)).mean()
    net.eval()
    np.testing.assert_allclose(in_training, net(row), rtol=4e-3)
