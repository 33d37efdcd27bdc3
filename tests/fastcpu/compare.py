import jax
import jax.numpy as jnp
import numpy as np

from jflaxit.fastcpu import COMPILER_OPTIONS, evaluate

# The tests compile hundreds of tiny programs.
QUICK = COMPILER_OPTIONS | {"xla_backend_optimization_level": 0}


def normal(shape):
    return np.random.default_rng(list(shape)).standard_normal(shape, np.float32)


def fast(function):
    return lambda *args: evaluate(jax.make_jaxpr(function)(*args), *args)


def with_gradients(function):
    def both(*args):
        result, pull_back = jax.vjp(function, *args)
        return result, *pull_back(jnp.asarray(normal(result.shape), result.dtype))

    return both


def assert_equal_to_xla(function, *args, tolerance=2e-5, reference=None):
    """`tolerance` is relative to the largest value."""
    reference = reference or function
    both = jax.jit(lambda *args: (fast(function)(*args), reference(*args)), compiler_options=QUICK)
    ours, xlas = both(*args)
    for actual, expected in zip(ours, jax.tree.leaves(xlas), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
