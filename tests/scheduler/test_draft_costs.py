import pytest

from kvboost.engine.speculation.costs import StepCost, StepEstimate


def test_the_cost_of_a_row_comes_from_narrow_and_wide_passes():
    cost = StepCost()
    cost.add(500, 10.2, 1)
    assert cost.line() is None
    for _ in range(3):
        cost.add(1, 0.22, 1)
    assert cost.line() == pytest.approx((0.2, 0.02))
    cost.add(1, 60, 1)
    assert cost.line()[0] < 0.25


def test_a_row_pays_if_it_raises_the_rate():
    estimate = StepEstimate(tokens=1, seconds=10, seconds_per_row=2)
    assert (estimate.pays(0.3), estimate.pays(0.2), estimate.pays(0.3, 1)) == (True, False, False)
    estimate.add(0.9)
    assert not estimate.pays(0.3)
