"""An example takes seconds, so few are run. COMBINATIONS=100 in the environment runs that many."""

import os

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from jflaxit import Predictor
from tests.combinations.runs import (
    DATA,
    STEPS_IN_EPOCH,
    TEMPLATES,
    Case,
    build,
    images,
    interrupt,
    outcome,
    state,
)

EXAMPLES = int(os.environ.get("COMBINATIONS", 2))
STEPS = 2 * STEPS_IN_EPOCH
# Hypothesis begins with the first of each choice, so those are the ones that turn a feature on.
ON = st.sampled_from([True, False])


@st.composite
def cases(draw):
    # bfloat16 without jit is refused.
    precision, jit = draw(st.sampled_from([("float32", True), ("bfloat16", True), ("float32", False)]))
    return Case(
        template=draw(st.sampled_from(list(TEMPLATES))),
        module=draw(st.sampled_from(["nnx", "linen"])),
        data=draw(st.sampled_from(list(DATA))),
        accumulate=draw(st.sampled_from([3, 2, 1])),
        ema=draw(st.sampled_from([0.8, None])),
        clip=draw(ON),
        schedule=draw(ON),
        step_decay=draw(ON),
        d_turn=draw(st.sampled_from([2, 1])),
        precision=precision,
        jit=jit,
        augment=draw(ON),
        short_last_batch=draw(st.booleans()),
    )


@pytest.mark.extended
@seed(111)
@settings(max_examples=EXAMPLES, phases=[Phase.generate])  # Shrinking would take minutes.
@given(case=cases(), stop=st.integers(1, STEPS))
def test_any_combination_learns_resumes_to_the_bit_and_exports_what_it_predicts(tmp_path_factory, case, stop):
    folder = tmp_path_factory.mktemp("case")
    whole = build(case, folder / "whole")
    before = state(whole)
    whole.train()
    after = state(whole)
    assert whole.step == STEPS and all(np.isfinite(array).all() for array in after.values())
    learnt = [name for name in after if "optimizer" not in name and name.endswith(("kernel", "mean"))]
    assert learnt and [name for name in learnt if np.array_equal(before[name], after[name])] == []

    assert interrupt(build(case, folder / "cut", stop)).step in (stop - 1, stop)
    resumed = build(case, folder / "cut")
    resumed.train(resume=True)
    assert outcome(resumed) == outcome(whole)

    if not case.is_gan:
        inputs = images(5, 2)[0]
        exported = Predictor(folder / "cut")(inputs)
        np.testing.assert_array_equal(exported, Predictor(folder / "whole")(inputs))
        tolerance = 1e-5
        np.testing.assert_allclose(exported, resumed.predict(inputs), rtol=0, atol=tolerance)
