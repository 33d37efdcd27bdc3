import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.fastcpu.compare import fast


def draw(key):
    shape = 3, 129, 65
    return (
        jax.random.bits(key, shape),
        jax.random.bernoulli(key, 0.8, shape),
        jax.random.bits(key, shape, jnp.uint8),
    )


@pytest.mark.parametrize(("kind", "is_partitionable"), [(None, True), (None, False), ("rbg", True)])
def test_random_bits_are_jaxs_own(kind, is_partitionable):
    key = jax.random.fold_in(jax.random.key(0, impl=kind), 7)
    with jax.threefry_partitionable(is_partitionable):
        for ours, jaxs in zip(jax.jit(fast(draw))(key), jax.jit(draw)(key), strict=True):
            np.testing.assert_array_equal(ours, jaxs)


def test_a_dropout_mask_is_drawn_without_a_loop():
    mask = jax.jit(fast(lambda key: jax.random.bernoulli(key, 0.8, (64, 512))))
    assert "stablehlo.while" not in mask.lower(jax.random.key(0)).as_text()
