from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax

from jflaxit.fastcpu import loops, recurrent
from tests.fastcpu.compare import assert_equal_to_xla, fast, normal, with_gradients


def products_in_loops(function, *args):
    equations = jax.make_jaxpr(fast(function))(*args).eqns
    return [
        str(each.params["jaxpr"]).count("dot_general") for each in equations if each.primitive.name == "scan"
    ]


@pytest.fixture
def always_stacked(monkeypatch):
    monkeypatch.setattr(recurrent, "_WORTH_SHARING", 0)


def unrolled(cell, width):
    """A Flax cell over five steps with its gradients, and operands for that."""
    graph, shapes, others = nnx.split(
        nnx.eval_shape(lambda: cell(3, width, rngs=nnx.Rngs(0))), nnx.Param, ...
    )
    shapes, structure = jax.tree.flatten(shapes)

    @with_gradients
    def layer(x, *weights):
        step, zeros = nnx.merge(graph, jax.tree.unflatten(structure, weights), others), jnp.zeros((2, width))
        return lax.scan(lambda *args: step(*args), (zeros, zeros) if "LSTM" in cell.__name__ else zeros, x)[1]

    return (
        layer,
        normal((5, 2, 3)),
        *(normal(each.shape) / (width / 2 + at) for at, each in enumerate(shapes)),
    )


CELLS = {nnx.OptimizedLSTMCell: 1, nnx.GRUCell: 1, nnx.SimpleCell: 1, nnx.LSTMCell: 4}


@pytest.mark.parametrize("cell", CELLS)
def test_only_the_recurrent_products_of_flaxs_cells_stay_in_the_loop(cell):
    assert_equal_to_xla(*unrolled(cell, 4))
    assert products_in_loops(*unrolled(cell, 4)) == [CELLS[cell]] * 2


@pytest.mark.parametrize("cell", CELLS)
def test_the_recurrent_products_become_one_stack(cell, always_stacked):
    layer, *operands = unrolled(cell, 64)
    assert_equal_to_xla(layer, *operands)
    assert products_in_loops(layer, *operands) == [1, 1]
    assert str(jax.make_jaxpr(fast(layer))(*operands)).count("], [1]), ([0], [0]))") == 2


def test_the_gradients_loop_computes_the_slopes_of_the_gates_and_sums_no_bias():
    layer, *operands = unrolled(nnx.OptimizedLSTMCell, 4)
    plain, ours = (
        [each for each in jax.make_jaxpr(function)(*operands).eqns if each.primitive.name == "scan"][-1]
        for function in (layer, fast(layer))
    )
    rows = [sum(atom.aval.shape == (5, 2, 4) for atom in each.invars) for each in (plain, ours)]
    assert rows[1] <= rows[0] - 5
    assert "reduce_sum" in str(plain) and "reduce_sum" not in str(ours)


# Each makes a new value from two earlier ones, the row and the weight.
OPERATIONS = [
    lambda a, b, x, w: x @ w,
    lambda a, b, x, w: a @ w,
    lambda a, b, x, w: w @ a,
    lambda a, b, x, w: a.T @ b / 4,
    lambda a, b, x, w: a + lax.dot_general(b, x, (([0], [0]), ([], []))).T,
    lambda a, b, x, w: a + b @ x,
    lambda a, b, x, w: a + b,
    lambda a, b, x, w: jnp.tanh(a) * b,
    lambda a, b, x, w: jax.nn.sigmoid(a @ w) + b @ w.T,
    lambda a, b, x, w: a + b.sum(0),
    lambda a, b, x, w: w,
    lambda a, b, x, w: x,
]
earlier = st.integers(0, 11)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), earlier, earlier), min_size=2, max_size=6),
    st.lists(earlier, min_size=4, max_size=4),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1 << 20]),
)
def test_any_loop_has_xlas_values_and_gradients(program, picks, reverse, differentiate, worth_sharing):
    def loop(start, rows, w):
        def step(carry, x):
            values = list(carry)
            for operation, a, b in program:
                values.append(operation(values[a % len(values)], values[b % len(values)], x, w))
            chosen = [values[-1 - pick % len(values)] for pick in picks]
            return tuple(chosen[:2]), tuple(chosen[2:])

        ends, results = lax.scan(step, (start, start.T), rows, reverse=reverse)
        return jnp.concatenate([jnp.stack(ends), *results])

    operands = normal((3, 3)) / 3, normal((4, 3, 3)) / 3, jnp.cos(normal((3, 3))) / 3
    with mock.patch.multiple(recurrent, _WORTH_SHARING=worth_sharing, _LARGE_GATE=worth_sharing):
        assert_equal_to_xla(with_gradients(loop) if differentiate else lambda *args: [loop(*args)], *operands)


@pytest.mark.parametrize(("rows", "stored"), [(64, 1), (2, 0)])
def test_only_a_large_gate_is_stored(rows, stored):
    def gated(inputs, w):
        return lax.scan(lambda h, x: (h * jax.nn.sigmoid(x @ w), h), inputs[0], inputs)

    operands = normal((3, rows, 32)), normal((32, 32)) / 6
    assert_equal_to_xla(gated, *operands)
    (loop,) = (each for each in jax.make_jaxpr(fast(gated))(*operands).eqns if each.primitive.name == "scan")
    assert str(loop).count("optimization_barrier") == stored


def test_a_loop_that_saves_memory_keeps_its_products(monkeypatch):
    def chunked(rows, w):
        return lax.scan(lambda total, x: (total + jnp.tanh(x @ w).sum(), None), 0.0, rows)[:1]

    operands = normal((4, 2, 3)), normal((3, 50))
    assert products_in_loops(chunked, *operands) == [0]
    monkeypatch.setattr(loops, "_MAX_KEPT_ELEMENTS", 300)
    assert products_in_loops(chunked, *operands) == [1]


def test_a_weight_is_transposed_once_for_all_steps():
    @with_gradients
    def loop(start, w):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), h), start, length=3)[1]

    operands = normal((2, 5)), normal((5, 5)) / 3
    assert_equal_to_xla(loop, *operands)
    _, steps = (each for each in jax.make_jaxpr(fast(loop))(*operands).eqns if each.primitive.name == "scan")
    products = [each for each in steps.params["jaxpr"].eqns if each.primitive.name == "dot_general"]
    assert [each.params["dimension_numbers"][0] for each in products] == [((1,), (0,))]


def test_a_loop_that_writes_to_a_ref_keeps_its_order(always_stacked):
    def loop(start, rows, w):
        def step(h, x):
            ref = jax.new_ref(jnp.zeros_like(h))
            ref[...] = h @ w
            return jnp.tanh(ref[...] + x @ w), None

        return lax.scan(step, start, rows)[:1]

    assert_equal_to_xla(loop, normal((2, 64)), normal((3, 2, 64)), normal((64, 64)) / 8)
