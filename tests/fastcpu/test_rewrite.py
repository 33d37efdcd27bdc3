import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jflaxit.fastcpu import choice, patches, winograd
from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


def layer(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return lax.reduce_window(jnp.tanh(y), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")


with_jvp, with_vjp = jax.custom_jvp(layer), jax.custom_vjp(layer)
with_jvp.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))
with_vjp.defvjp(lambda x, w: (layer(x, w), (x, w)), lambda saved, y: jax.vjp(layer, *saved)[1](y))

NESTED = {
    "jit": with_gradients(jax.jit(layer)),
    "remat": with_gradients(jax.checkpoint(layer)),
    "scan": with_gradients(lambda x, w: lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]),
    "cond": with_gradients(lambda x, w: lax.cond(x.max() > 0, layer, lambda x, w: x, x, w)),
    "while": lambda x, w: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w)), (0, x)),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}
OPERANDS = normal((2, 4, 4, 2)), normal((2, 2, 2, 2)) / 4


@pytest.mark.parametrize("name", NESTED)
def test_equations_inside_calls_loops_and_branches_are_replaced(name, monkeypatch):
    monkeypatch.setattr(choice, "choose", lambda *_, **__: patches)
    assert_equal_to_xla(NESTED[name], *OPERANDS)
    assert "stablehlo.convolution" not in jax.jit(fast(NESTED[name])).lower(*OPERANDS).as_text()


@pytest.mark.parametrize("name", ["scan", "remat"])
def test_a_form_with_constants_works_inside_them(name, monkeypatch):
    monkeypatch.setattr(choice, "choose", lambda *_, **__: winograd)
    assert_equal_to_xla(NESTED[name], *OPERANDS)
    assert "stablehlo.convolution" not in jax.jit(fast(NESTED[name])).lower(*OPERANDS).as_text()


def test_a_callback_still_runs():
    seen = []

    def step(x, w):
        jax.debug.callback(seen.append, x.size)
        return layer(x, w)

    jax.jit(fast(jax.jit(step)))(*OPERANDS)
    jax.effects_barrier()
    assert seen == [64]


@pytest.mark.parametrize("channels", [2, 128])
def test_a_repeated_convolution_is_computed_once(channels):
    def operations(function):
        shapes = (64 if channels > 2 else 8, 8, 8, channels), (3, 3, channels, channels)
        step = jax.jit(fast(function)).lower(*(jax.ShapeDtypeStruct(each, jnp.float32) for each in shapes))
        return step.compile().as_text().count(" dot(" if channels > 2 else " convolution(")

    assert operations(lambda x, w: layer(x, w) * jax.jit(layer)(x, w)) == operations(layer) > 0
