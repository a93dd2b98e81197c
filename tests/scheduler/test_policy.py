import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvboost.engine.policy import Claim, fits, has_rows, share_rows, should_wait


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 40))
def test_the_budget_is_used_but_never_passed(wanted, budget):
    shares = share_rows(wanted, budget)
    assert sum(shares) == min(budget, sum(wanted))
    assert all(0 <= share <= want for share, want in zip(shares, wanted, strict=True))


def test_a_long_prompt_does_not_hold_up_replies():
    assert share_rows([100, 1, 50, 1], 10) == [8, 1, 0, 1]


def test_shared_slots_are_counted_once():
    claims = [Claim(np.arange(10), 3), Claim(np.arange(12), 2)]
    assert fits(claims, 17)
    assert not fits(claims, 16)


def test_short_requests_overtake_a_long_one_by_at_most_half_a_step():
    assert has_rows([9], 100, 10)
    assert has_rows([100, 1], 4, 10)
    assert not has_rows([100, 1], 5, 10)


def test_a_request_waits_only_for_rows_that_another_computes():
    wanted, other = np.arange(40), np.append(np.arange(30), 99)
    assert should_wait(wanted, 22, [(other, np.arange(31))])
    assert not should_wait(wanted, 23, [(other, np.arange(31))])
    assert not should_wait(wanted, 0, [(other, np.array([0, 1, 30]))])
