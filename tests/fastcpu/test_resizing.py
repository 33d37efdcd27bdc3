import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jflaxit.fastcpu import resizing
from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


@pytest.fixture(scope="module", autouse=True)
def also_for_small_images():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resizing, "_MIN_SIZE", 0)
        yield


def has_product(function, *args):
    return "dot_general" in str(jax.make_jaxpr(fast(function))(*args))


sizes = st.tuples(st.integers(1, 12), st.integers(1, 4), st.integers(1, 4)).map(
    lambda n: (n[0] * n[1], n[0] * n[2])
)


@settings(max_examples=12)
@given(
    st.lists(sizes, min_size=1, max_size=4), st.sampled_from(["linear", "cubic", "lanczos3"]), st.booleans()
)
def test_a_resize_gives_xlas_values_and_gradients(axes, method, antialias):
    before, after = zip(*axes[:3], *[(3, 3)] * len(axes[3:]), strict=True)
    assert_equal_to_xla(
        with_gradients(lambda x: jax.image.resize(x, after, method, antialias)), normal(before)
    )


@pytest.mark.parametrize("shape", [(2, 32, 48, 3), (2, 8, 6, 3), (2, 24, 16, 3), (2, 16, 24, 6)])
def test_no_product_is_left_of_a_resize_by_simple_factors(shape):
    layer, x = with_gradients(lambda x: jax.image.resize(x, shape, "linear")), normal((2, 16, 24, 3))
    assert_equal_to_xla(layer, x)
    assert has_product(layer, x) == (shape[-1] == 6)  # From three channels, the matrix is mostly not zeros.


@settings(max_examples=5)
@given(st.integers(33, 70), st.integers(20, 150), st.sampled_from(["linear", "cubic"]))
def test_no_product_is_left_of_a_resize_by_any_factor(before, after, method):
    layer, x = with_gradients(lambda x: jax.image.resize(x, (2, after, 3), method)), normal((2, before, 3))
    assert_equal_to_xla(layer, x)
    assert not has_product(layer, x)


def test_a_penalty_on_the_gradient_is_differentiated_through_a_resize():
    def penalty(x):
        return (jax.grad(lambda x: jnp.sin(jax.image.resize(x, (2, 32, 32), "linear")).sum())(x) ** 2).sum()

    assert_equal_to_xla(jax.value_and_grad(penalty), normal((2, 16, 16)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.image.resize(x, (40, 1), "linear"),
        lambda x: jax.image.scale_and_translate(x, (80, 80), (0, 1), x[0, :2] + 3, x[1, :2], "linear"),
        jax.jit(lambda x: x @ x.T),
        jax.jit(lambda x: jnp.tri(40) @ x),
        jax.jit(lambda x: x @ jnp.eye(40) @ x),
        jax.jit(lambda x: (y := x @ jnp.eye(40, k=1), y.T, x)),
        jax.jit(lambda x: (x @ jnp.eye(40, k=1), x.T)),
    ],
)
def test_other_products_in_a_call_are_kept(function):
    x = normal((40, 40))
    assert_equal_to_xla(function, x)
    assert has_product(function, x)


@pytest.mark.parametrize("length", [24, 480], ids=["in both directions", "forward only"])
def test_a_resize_may_be_rematerialized(length):
    block = jax.checkpoint(lambda x: jnp.tanh(jax.image.resize(x, (2, length, 3), "linear")))
    with jax.numpy_rank_promotion("raise"):
        assert_equal_to_xla(with_gradients(block), normal((2, 12, 3)))
