import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients

KINDS = {"max": (-np.inf, lax.max), "min": (np.inf, lax.min), "sum": (0.0, lax.add)}


@st.composite
def windows(draw):
    """A shape, and the window, strides and padding along its axes."""
    axes = [(2, 1, 1, (0, 0))]
    for _ in range(draw(st.sampled_from([2, 2, 1]))):
        size, window, stride = draw(st.integers(1, 8)), draw(st.integers(1, 3)), draw(st.integers(1, 3))
        padding = draw(st.tuples(*[st.integers(0, window - 1)] * 2))
        assume(size + sum(padding) >= window)
        axes.append((size, window, stride, padding))
    axes.insert(draw(st.sampled_from([len(axes), 1])), (3, 1, 1, (0, 0)))
    return list(zip(*axes, strict=True))


def pooling(kind, *window):
    return with_gradients(lambda x: lax.reduce_window(x, *KINDS[kind], *window))


@settings(max_examples=20)
@given(windows(), st.sampled_from(list(KINDS)))
def test_pooling_gives_xlas_values_and_gradients_among_many_ties(case, kind):
    shape, *window = case
    assert_equal_to_xla(pooling(kind, *window), normal(shape).round())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nan_and_infinity_send_the_gradient_where_xla_does(dtype):
    x = np.random.default_rng(0).choice([np.nan, -np.inf, np.inf, 0, 1, 2], (4, 6, 6, 2)).astype(dtype)
    assert_equal_to_xla(pooling("max", (1, 2, 2, 1), (1, 2, 2, 1), "VALID"), x)


@pytest.mark.parametrize("stride", [1, 2, 7])
def test_the_gradient_of_a_large_sum_is_spread_without_a_second_sum(stride):
    layer, x = pooling("sum", (1, 7, 7, 1), (1, stride, stride, 1), "VALID"), normal((2, 7, 7, 3))
    assert_equal_to_xla(layer, x)
    assert str(jax.make_jaxpr(fast(layer))(x)).count("reduce_window_sum") == (stride == 7)


@settings(max_examples=8)
@given(st.integers(10, 60), st.integers(1, 4), st.integers(1, 2), st.integers(0, 30), st.integers(0, 9))
def test_a_moving_sum_gives_xlas_values_and_gradients(taps, stride, dilation, low, high):
    window = (
        (1, taps, 3, 1),
        (1, stride, 1, 1),
        [(0, 0), (low, high), (1, 0), (0, 0)],
        None,
        (1, dilation, 1, 1),
    )
    layer, x = pooling("sum", *window), normal((2, 125, 4, 3))
    assert_equal_to_xla(layer, x)
    assert "reduce_window" not in str(jax.make_jaxpr(fast(layer))(x))


def test_a_nan_reaches_only_the_moving_sums_that_hold_it():
    x = normal((2, 90, 3))
    x[0, 40, 1] = np.nan
    assert_equal_to_xla(pooling("sum", (1, 29, 1), (1, 1, 1), "SAME"), x)


@pytest.mark.parametrize("kind", KINDS)
def test_no_loop_over_windows_is_left(kind):
    text = str(jax.make_jaxpr(fast(pooling(kind, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")))(normal((2, 8, 8, 3))))
    assert "select_and_scatter" not in text
    assert "reduce_window" not in text


@pytest.mark.parametrize(("window", "strides"), [((7, 5), (1, 1)), ((6, 6), (2, 3)), ((9, 8), (9, 8))])
@pytest.mark.parametrize(("start", "reducer"), [(-np.inf, lax.max), (np.inf, lax.min)])
def test_a_large_window_sends_a_tie_where_xla_does(window, strides, start, reducer):
    layer = with_gradients(
        lambda x: lax.reduce_window(x, start, reducer, (1, *window, 1), (1, *strides, 1), "SAME")
    )
    tied = normal((2, 9, 8, 3)).round()
    assert_equal_to_xla(layer, tied)
    assert "select_and_scatter" not in str(jax.make_jaxpr(fast(layer))(tied))


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((70, 1), (1, 1), "VALID"),
        ((30, 2), (30, 2), "VALID"),
        ((30, 2), (30, 2), "SAME"),
        ((70, 5), (1, 1), "VALID"),
    ],
)
def test_long_windows_side_by_side_send_a_tie_where_xla_does(kind, window, strides, padding):
    layer, tied = pooling(kind, (1, *window, 1), (1, *strides, 1), padding), normal((2, 70, 5, 3)).round()
    assert_equal_to_xla(layer, tied)
    assert "select_and_scatter" not in str(jax.make_jaxpr(fast(layer))(tied))
