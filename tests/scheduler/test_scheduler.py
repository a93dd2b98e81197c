import dataclasses
import random

import pytest

from kvboost import BudgetError, TokenKind
from kvboost.cache.retention import Retention
from kvboost.engine.request import Task
from kvboost.engine.sequence import Status
from tests.scheduler.harness import Harness, expected_output, text

A, B = text(1, 100), text(2, 100)


def kinds_of_step(harness):
    return [
        type(plan.kv_edit.operation).__name__ if plan.kv_edit else "forward"
        for plan in harness.plans
    ]


def test_a_sequence_waits_prefills_decodes_and_finishes():
    harness = Harness(max_step_tokens=60)
    sequence = harness.add(A, 3)
    statuses = [sequence.status] + [harness.step() and sequence.status for _ in range(4)]
    assert [each.name for each in statuses] == [
        "WAITING",
        "PREFILLING",
        "DECODING",
        "DECODING",
        "FINISHED",
    ]
    assert harness.rows() == [[60], [40], [1], [1]]
    assert harness.scheduler.schedule().is_empty
    with pytest.raises(dataclasses.FrozenInstanceError):
        sequence.request.max_tokens = 9


def test_decoding_goes_on_during_a_long_chunked_prefill():
    harness = Harness(max_step_tokens=40)
    harness.add(text(3, 5), 4)
    harness.add(A)
    harness.run()
    assert harness.rows() == [[5, 35], [1, 39], [1, 26], [1]]


def test_a_shared_prefix_is_prefilled_once():
    harness = Harness()
    _, second = harness.add([*A, 1]), harness.add([*A, 2, 3])
    harness.run()
    assert (harness.rows(), second.output.count(TokenKind.EXACT)) == ([[101], [2]], 100)


def test_the_sequence_admitted_last_is_preempted_and_resumes_with_the_same_output():
    harness = Harness(slots=260)
    older, newer = harness.add(A[:50], 150), harness.add(B[:50], 150)
    while newer.status is not Status.PREEMPTED:
        harness.step()
        assert older.status is Status.DECODING
    assert (harness.scheduler.waiting, len(newer.slots)) == ([newer], 0)
    assert harness.run()["pauses"] == 1
    assert newer.output.token_ids == expected_output(B[:50], 150)


def test_an_abort_frees_the_slots_and_keeps_what_was_prefilled():
    harness = Harness(max_step_tokens=30)
    running, waiting = harness.add(A), harness.add(B)
    harness.step()
    for sequence in (running, waiting, running):
        harness.scheduler.abort(sequence)
    assert harness.step().is_empty
    assert (running.status, waiting.status) == (Status.FINISHED, Status.FINISHED)
    assert harness.run()["cached_slots"] == 30


def test_any_other_request_ends_a_background_one():
    harness = Harness()
    background = harness.add(A, 0, Task.PREFILL_ONLY, background=True)
    harness.step()
    harness.add(B)
    harness.run()
    assert (harness.rows(), background.output.is_prefilled) == ([[64], [100]], False)


def test_a_request_that_pins_leave_no_room_for_is_refused():
    harness = Harness(slots=150)
    harness.warm(A, retention=Retention(pin=True))
    refused, served = harness.add(B), harness.add(B[:40])
    harness.run()
    assert isinstance(refused.output.error, BudgetError)
    assert served.output.finish_reason == "length"


@pytest.mark.parametrize(
    ("strategy", "steps"),
    [
        ("auto", ["MoveKV", "forward", "SumKV", "forward", "CorrectDrift", "forward"]),
        ("cacheblend", ["MoveKV", "forward", "forward"]),
        ("none", ["MoveKV", "forward"]),
    ],
)
def test_a_repair_goes_through_its_stages(strategy, steps):
    harness = Harness(recompute_strategy=strategy)
    harness.warm(text(9, 20) + A + B)
    sequence = harness.add(text(3, 10) + B + A + text(4, 20))
    harness.run()
    assert kinds_of_step(harness) == steps
    assert sequence.output.count(TokenKind.MOVED) == (200 if strategy == "none" else 170)


def test_the_sources_of_a_move_can_be_evicted_for_the_next_request_of_the_same_pass():
    harness = Harness(slots=260, recompute_strategy="none")
    harness.warm(A)
    moved, _ = harness.add(text(3, 10) + A + text(4, 20)), harness.add(B)
    harness.run()
    assert (harness.rows(), moved.output.count(TokenKind.MOVED)) == ([[30, 100]], 100)


def test_a_dry_run_stops_after_scoring_and_stores_nothing():
    harness = Harness()
    harness.warm(A)
    sequence = harness.add(text(3, 10) + A + text(4, 20), task=Task.DRY_RUN)
    assert harness.run()["cached_slots"] == 100
    assert kinds_of_step(harness) == ["MoveKV", "forward"]
    assert sequence.output.count(TokenKind.REPAIRED) == 15


def test_an_externally_sampled_sequence_runs_only_when_it_has_a_token():
    harness = Harness()
    sequence = harness.add(A, 9, Task.EXTERNALLY_SAMPLED)
    harness.step()
    assert harness.step().is_empty
    harness.scheduler.supply_token(sequence, 5)
    assert harness.step().batch[0].row_groups[0].tokens.tolist() == [5]
    assert len(sequence.output.unsampled_logits) == 2


def test_after_running_out_of_memory_each_sequence_gets_one_try_alone():
    harness, error = Harness(), MemoryError()
    harness.warm(text(3, 50))
    first, second, scheduler = harness.add(A), harness.add(B), harness.scheduler
    scheduler.fail(scheduler.schedule(), error, out_of_memory=True)
    assert scheduler.stats()["cached_slots"] == 0
    scheduler.fail(scheduler.schedule(), error, out_of_memory=True)
    harness.run()
    assert (first.output.error, second.output.error, harness.rows()) == (error, None, [[100]])


def test_a_failed_move_ends_only_its_own_sequence():
    harness, error = Harness(), RuntimeError()
    harness.warm(A)
    plain, moved = harness.add(B), harness.add(text(3, 10) + A + text(4, 20))
    harness.scheduler.fail(harness.scheduler.schedule(), error, out_of_memory=False)
    harness.run()
    assert (plain.output.error, moved.output.error) == (None, error)
    harness.scheduler.reset()
    assert harness.cache.num_free == 1000


def test_any_traffic_gets_the_right_tokens_within_the_budgets():
    stats = [serve_random_traffic(seed) for seed in range(6)]
    for name in ("pauses", "evictions", "moved_tokens", "accepted_tokens"):
        assert any(each[name] for each in stats)


def serve_random_traffic(seed):
    chance, asked = random.Random(seed), {}
    strategy = ["auto", "selective", "none"][seed % 3]
    harness = Harness(400, drafts=True, max_step_tokens=48, recompute_strategy=strategy)
    for _ in range(40):
        prompt = [x for n in chance.sample(range(6), chance.randint(1, 3)) for x in text(n, 50)]
        count, mode = chance.choice([1, 5, 200]), chance.choice(["prefix_cache", "chunk_kv_reuse"])
        asked[harness.add(prompt, count, mode=mode)] = expected_output(prompt, count)
        for _ in range(chance.randrange(12)):
            plan = harness.scheduler.schedule()
            if plan.batch and chance.random() < 0.04:
                harness.scheduler.fail(plan, MemoryError(), out_of_memory=True)
            else:
                harness.execute(plan)
            assert sum(len(rows.tokens) for each in plan.batch for rows in each.row_groups) <= 48
            running = harness.scheduler.running.values()
            assert all(len(x.slots) <= len(x.tokens) for x in running)  # no draft keeps a slot
        if chance.random() < 0.15:
            harness.scheduler.abort(aborted := chance.choice(list(asked)))
            del asked[aborted]
    stats = harness.run()
    for sequence, tokens in asked.items():
        assert sequence.output.token_ids == tokens or isinstance(sequence.output.error, MemoryError)
    harness.scheduler.reset()
    assert harness.cache.num_free == 400
    return stats
