from flax import nnx

from jflaxit import Model
from jflaxit.models import TableNet, build
from tests.helpers import assert_same, weights


def test_a_built_network_has_the_weights_of_one_made_directly():
    direct = TableNet(5, 2, rngs=nnx.Rngs(3))
    assert_same(weights(Model(direct)), weights(Model(build(TableNet, 5, 2, seed=3))), 1e-6)
