import jax
import jax.numpy as jnp
import pytest

from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


@pytest.mark.parametrize(
    ("inputs", "kernel"), [((40, 3), (3, 5)), ((4, 9, 5), (5, 3)), ((4, 9, 3), (3, 2, 4)), ((40, 3), (3,))]
)
def test_a_dense_layer_has_xlas_gradients(inputs, kernel):
    layer, operands = with_gradients(lambda x, w: jnp.tensordot(x, w, 1)), (normal(inputs), normal(kernel))
    assert_equal_to_xla(layer, *operands)
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(layer))(*operands))
