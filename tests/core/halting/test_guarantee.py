import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import simulated
from haltwise.evaluation.selection import examples_needed, highest_within, learn_then_test, p_value


def test_the_p_value_by_hand():
    assert p_value([0] * 100, 0.05) == pytest.approx(0.95**100)
    tail = sum(math.comb(200, k) * 0.05**k * 0.95 ** (200 - k) for k in range(5))
    assert p_value([1] * 4 + [0] * 196, 0.05) == pytest.approx(math.e * tail)
    assert p_value([0.5] * 10, 0.05) == 1


@given(st.floats(0.002, 0.5), st.floats(0.5, 0.999))
def test_the_examples_needed_are_just_enough(tolerance, confidence):
    needed = examples_needed(tolerance, confidence)
    assert p_value([0] * needed, tolerance) <= (1 - confidence) * (1 + 1e-9)
    assert needed == 1 or p_value([0] * (needed - 1), tolerance) > (1 - confidence) * (1 - 1e-9)
    assert examples_needed(0.01, 0.95) == 299


def test_testing_stops_at_the_first_failure():
    risks = {0.9: [0] * 99, 0.8: [1] * 99, 0.7: [0] * 99}
    assert learn_then_test(risks, risks.get, 0.05, 0.95, full=1) == 0.9
    assert learn_then_test([0.8, 0.7], risks.get, 0.05, 0.95, full=1) == 1


@pytest.mark.parametrize("shape", simulated.RISKS)
def test_a_thousand_calibrations_fail_no_more_often_than_allowed_and_save_steps(shape):
    risks, steps = simulated.calibrations(shape, 0.05, 0.9, examples=500)
    assert np.mean(risks > 0.05) <= 0.1
    assert steps.mean() < 0.65 * simulated.CAP


def test_the_simulation_catches_a_choice_without_a_margin():
    risks, _ = simulated.calibrations("yes or no", 0.05, 0.9, examples=500, choose=simulated.by_the_mean)
    assert np.mean(risks > 0.05) > 0.2


def test_a_budget_is_found_by_halving():
    within, beyond = highest_within(2.5, lambda threshold: 1 + 3 * threshold**2, halvings=12)
    assert within <= 0.5**0.5 < beyond < within + 0.002
    assert (highest_within(0.5, lambda _: 1, halvings=3), highest_within(2, lambda _: 1, halvings=3)) == (None, (1, 1))
