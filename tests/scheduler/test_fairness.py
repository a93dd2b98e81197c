"""Owners share admission, steps and the pool, and `priority` orders one owner's requests."""

import random

import pytest

from kvboost.engine import fairness
from kvboost.engine.request import Task
from kvboost.engine.sequence import Status
from kvboost.options import Generation
from tests.scheduler.harness import Harness, expected_output, text


def cheap_rows(harness, rows):
    """Make that many rows cost as much as a pass itself."""
    harness.scheduler._steps.break_even = lambda: rows
    return harness


def rows_by_owner(harness, plan, sequences):
    owners = {x.request.id: x.request.owner for x in sequences}
    rows = dict.fromkeys(owners.values(), 0)
    for each in plan.batch:
        rows[owners[each.request_id]] += each.num_rows
    return rows


def test_a_short_request_starts_at_once_and_shares_small_steps_with_a_crowd():
    harness = cheap_rows(Harness(100_000, max_step_tokens=64), 6)
    crowd = [harness.add(text(n, 10), 500, owner="a") for n in range(128)]
    for _ in range(30):
        harness.step()
    short = harness.add(text(999, 20), 5, owner="b")
    steps = [rows_by_owner(harness, harness.step(), [*crowd, short]) for _ in range(5)]
    assert short.output.token_ids == expected_output(text(999, 20), 5)
    assert steps == [{"a": 20, "b": 20}] + [{"a": 6, "b": 1}] * 4


def test_slow_passes_of_a_crowd_do_not_earn_it_more_rows():
    sharer = fairness.StepSharer()
    assert sharer.break_even() is None
    for rows, seconds in (512, 1.28), (1, 0.03), *[(64, 0.3), (80, 0.3)] * 20:
        sharer.record_pass(rows, seconds)
    assert sharer.break_even() == 12


def test_an_owner_with_few_rows_gives_them_to_its_sequences_in_turn():
    harness = cheap_rows(Harness(100_000), 4)
    crowd = [harness.add(text(n, 10), 500, owner="a") for n in range(12)]
    harness.step()
    harness.add(text(99, 1), 500, owner="b")
    for _ in range(6):
        harness.step()
    assert [len(x.output.token_ids) for x in crowd] == [3] * 12


def test_steps_stay_short_only_while_another_owner_was_recently_active(monkeypatch):
    harness, now = cheap_rows(Harness(100_000), 10), [1000]
    monkeypatch.setattr(fairness.time, "monotonic", lambda: now[0])
    harness.add(text(0, 5), owner="b")
    harness.run()
    harness.add(text(1, 3000), owner="a")
    harness.step()
    now[0] += 61
    harness.step()
    assert harness.rows()[1:] == [[80], [512]]


def test_a_short_request_goes_before_long_ones_with_prompt_logprobs():
    harness = Harness(100_000)
    for seed in range(4):
        harness.add(text(seed, 6000), generation=Generation(prompt_logprobs=0))
    harness.step()
    short = harness.add(text(9, 200))
    harness.step()
    assert short.is_done


def test_owners_take_turns_at_admission_and_priority_orders_only_their_own():
    harness = Harness(150)  # which has room for one at a time
    asked = [("a", 5), ("a", -9), ("a", -9), ("a", 0), ("b", 7)]
    sequences = [
        harness.add(text(n, 100), 2, owner=owner, priority=priority)
        for n, (owner, priority) in enumerate(asked)
    ]
    order = fairness.AdmissionOrder().arrange(sequences, [])
    assert [sequences.index(x) for x in order] == [1, 4, 2, 3, 0]
    while not sequences[4].is_done:
        harness.step()
    assert [x.is_done for x in sequences] == [False, True, False, False, True]


def test_the_lowest_priority_is_preempted_first():
    harness = Harness(300)
    low, high = (harness.add(text(n, 20), 200, priority=p) for n, p in enumerate((1, 0)))
    while Status.PREEMPTED not in (low.status, high.status):
        harness.step()
    assert low.status is Status.PREEMPTED


@pytest.mark.parametrize(("count", "starts"), [(6, True), (1, False)])
def test_an_owner_over_its_share_of_the_pool_yields_unless_it_has_one_sequence(count, starts):
    harness = Harness(1000)
    for seed in range(count):
        harness.add(text(seed, 900 // count - 64), 150, owner="a")
    for _ in range(3):
        harness.step()
    other = harness.add(text(9, 300), 1, owner="b")
    for _ in range(4):
        harness.step()
    assert other.is_done == starts
    harness.run()


@pytest.mark.parametrize("seed", range(12))
def test_every_owners_requests_end_right_on_a_tight_pool(seed):
    rng, asked = random.Random(seed), []
    harness = cheap_rows(Harness(500, heal=True, max_step_tokens=rng.choice([3, 64])), 4)
    for _ in range(25):
        prompt = [t for n in rng.sample(range(5), rng.randint(1, 4)) for t in text(n, 50)]
        fields = {"owner": rng.choice("aabcd"), "priority": rng.randint(-1, 1)}
        asked.append((harness.add(prompt, n := rng.choice([1, 90]), Task.GENERATE, **fields), n))
        for _ in range(rng.randrange(8)):
            harness.step()
    harness.run()
    for sequence, count in asked:
        assert sequence.output.token_ids == expected_output(sequence.request.prompt.tolist(), count)


def test_an_owners_new_request_starts_even_if_its_decoders_could_take_all_its_rows():
    harness = cheap_rows(Harness(100_000), 4)
    for seed in range(9):
        harness.add(text(seed, 2), 500, owner="a" if seed else "b")
    for _ in range(20):
        harness.step()
    late = harness.add(text(9, 10), owner="a")
    for _ in range(8):
        harness.step()
    assert late.is_done


def test_nothing_is_preempted_for_a_request_that_would_still_not_fit():
    harness = Harness(1000)
    for seed, length in enumerate((700, 20)):
        harness.add(text(seed, length), 40, owner="a")
    harness.step()
    harness.step()
    harness.add(text(9, 400), 1, owner="b")
    assert harness.run()["pauses"] == 0
