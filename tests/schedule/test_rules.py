import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kvboost.schedule import Claim, fits, share_rows, should_wait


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


def test_a_request_waits_only_for_more_than_is_cached():
    wanted, other = np.array([1, 2, 3, 4]), np.array([1, 2, 3, 9])
    assert should_wait(wanted, 2, [other])
    assert not should_wait(wanted, 3, [other])
