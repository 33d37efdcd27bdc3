import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jflaxit.fastcpu import stacks
from jflaxit.fastcpu.transposing import transposed
from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


@pytest.mark.parametrize(
    ("inputs", "kernel"),
    [((40, 3), (3, 5)), ((4, 9, 5), (5, 3)), ((4, 9, 3), (3, 2, 4)), ((40, 3), (3,)), ((8, 3), (3, 20))]
    + [((512, 3), (3, 5)), ((7, 150, 6), (6, 4)), ((521, 3), (3, 5))]
    + [((*rows, 128), (128, 512)) for rows in [(), (1,), (2, 3)]],
)
def test_a_dense_layer_has_xlas_gradients(inputs, kernel):
    layer, operands = with_gradients(lambda x, w: jnp.tensordot(x, w, 1)), (normal(inputs), normal(kernel))
    assert_equal_to_xla(layer, *operands)
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(layer))(*operands))


@pytest.mark.parametrize(
    ("rows", "before", "after"), [(64, 16, 16), (32, 12, 16), (33, 32, 16), (32, 16, 24), (1030, 3, 5)]
)
def test_stacks_of_narrow_products_equal_numpys(rows, before, after):
    x, w, y = normal((3, rows, before)), normal((3, before, after)), normal((3, rows, after))
    np.testing.assert_allclose(jax.jit(stacks.times)(x, w), x @ w, atol=1e-4)
    np.testing.assert_allclose(jax.jit(stacks.transposed_times)(x, y), x.swapaxes(1, 2) @ y, atol=1e-4)


@pytest.mark.parametrize("shape", [(17, 256), (3, 20, 128), (5, 128), (40, 30)])
def test_a_transposition_in_blocks_equals_numpys(shape):
    np.testing.assert_array_equal(jax.jit(transposed)(normal(shape)), normal(shape).swapaxes(-1, -2))


@settings(max_examples=12)
@given(st.permutations("bhqk"), st.permutations("bhkd"), st.booleans(), st.sampled_from([1, 3]))
def test_a_stack_of_products_with_a_large_operand_gives_xlas_result(large, small, is_first, heads):
    lengths = {"b": 2, "h": heads, "q": 190, "k": 180, "d": 4}
    names = ["".join(each) for each in ((large, small) if is_first else (small, large))]
    layer = with_gradients(lambda *operands: jnp.einsum(",".join(names) + "->bqhd", *operands))
    assert_equal_to_xla(layer, *(normal([lengths[axis] for axis in name]) for name in names))


@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_gives_xlas_values_and_gradients(key_heads):
    layer = with_gradients(lambda *operands: jax.nn.dot_product_attention(*operands, is_causal=True))
    arrays = normal((2, 96, 4, 8)), *normal((2, 2, 100, key_heads, 8))
    assert_equal_to_xla(layer, *arrays)
    assert "optimization_barrier" in str(jax.make_jaxpr(fast(layer))(*arrays))
