import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


def test_batch_norm_has_xlas_gradient_also_far_from_zero():
    graph, state = nnx.split(nnx.BatchNorm(16, rngs=nnx.Rngs(0)))
    layer = with_gradients(lambda x: nnx.merge(graph, state, copy=True)(x))
    x = normal((4, 32, 32, 16)) + 5
    assert_equal_to_xla(layer, x, tolerance=1e-4)
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(layer))(x))


@pytest.mark.parametrize("shape", [(), (1, 256), (256, 1), (256, 256)])
def test_a_factor_leaves_a_sum_only_where_it_is_constant(shape):
    def sums(x, y, c):
        return [each.sum(axes) for each in (-(x * c), (x - c) * y, (x - c) * c) for axes in (0, 1, (0, 1))]

    assert_equal_to_xla(sums, normal((256, 256)) + 3, normal((256, 256)) ** 2, normal(shape) + 1)


@pytest.mark.parametrize("groups", [4, 32])
def test_group_normalization_has_xlas_values_and_gradient(groups):
    layer = with_gradients(nnx.GroupNorm(32, groups, rngs=nnx.Rngs(0)).__call__)
    assert_equal_to_xla(layer, normal((8, 16, 16, 32)))
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(layer))(normal((8, 16, 16, 32))))


def test_a_sum_of_few_terms_is_xlas():
    x = normal((32, 2, 16, 2, 32))
    x.flat[:2] = np.inf, np.nan
    assert_equal_to_xla(lambda x: [x.sum((1, 3))], x)
    assert "reduce_sum" not in str(jax.make_jaxpr(fast(lambda x: x.sum((1, 3))))(x))


@pytest.mark.parametrize("pool", [jnp.mean, jnp.max])
@pytest.mark.parametrize(("shape", "axes"), [((4, 8, 8, 64), (1, 2)), ((8, 128, 64), 1)])
def test_global_pooling_reads_a_stored_input_and_is_xlas_also_with_ties(pool, shape, axes):
    def pooled(x):
        return pool(nnx.relu(x - 2.5), axes)

    assert_equal_to_xla(with_gradients(pooled), normal(shape))
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(pooled))(normal(shape)))
