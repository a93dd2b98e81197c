"""Healing beside decoding, and the decision to move, under the harness's fixed costs."""

import random

import pytest

from kvboost.engine.moving import TurnCost, is_worth_moving
from kvboost.engine.request import Task
from kvboost.engine.sequence import Status
from tests.scheduler.harness import PASS_SECONDS, Harness, expected_output, text

PASSAGE = text(0, 300)


def moved(seed):
    return text(seed, 10) + PASSAGE + text(seed + 100, 20)


def healing(**options):
    harness = Harness(options.pop("slots", 50_000), heal=True, **options)
    harness.warm(PASSAGE)
    return harness


def answer(harness, prompt, max_tokens=1):
    sequence = harness.add(prompt, max_tokens)
    harness.run()
    assert sequence.output.token_ids == expected_output(prompt, max_tokens)
    return sequence


def heal_when_idle(harness):
    harness.scheduler.process_inputs()
    heal = harness.scheduler.start_idle_heal()
    harness.run()
    return heal


def test_a_long_reply_heals_its_own_prompt_and_slows_little():
    harness = healing()
    first = answer(harness, prompt := moved(1), 40)
    assert not first.output.is_exact
    steps = [rows for rows in harness.rows() if rows[0] == 1]
    seconds = sum(PASS_SECONDS + sum(rows) for rows in steps)
    assert 1.05 < seconds / (len(steps) * (PASS_SECONDS + 1)) <= 1.15
    second = answer(harness, prompt + first.output.token_ids + text(2, 5))
    assert second.output.is_exact
    assert second.output.spans[0].end >= len(prompt)


def test_the_pace_holds_over_a_heal_that_outlasts_the_reply():
    harness, passage = healing(), text(7, 8000)
    harness.warm(passage)
    answer(harness, text(1, 10) + passage + text(2, 20), 200)
    steps = harness.rows()[-199:]
    seconds = sum(PASS_SECONDS + sum(rows) for rows in steps)
    assert 1.13 < seconds / (199 * (PASS_SECONDS + 1)) <= 1.15
    assert max(map(sum, steps)) < PASS_SECONDS


def test_a_heal_gets_no_row_once_another_request_has_arrived():
    harness = healing(max_step_tokens=100)
    harness.add(moved(1), 50)
    while len(harness.step().batch) < 2:
        pass
    heal, other = harness.scheduler.healer.sequence, harness.add(text(5, 250))
    while not other.is_done:
        assert heal.request.id not in [each.request_id for each in harness.step().batch]
    assert (heal.status, heal.output.is_prefilled) == (Status.FINISHED, False)
    harness.run()
    assert answer(harness, moved(1) + text(3, 1)).output.is_exact


def test_a_heal_gives_up_its_slots_before_a_reply_is_preempted_or_cut():
    harness = healing(slots=800)
    sequence = harness.add(prompt := moved(1), 1000, may_truncate=True)
    harness.scheduler._heal_pace.rows = lambda: 0  # so that it never ends by itself
    assert harness.run()["pauses"] == 0
    assert sequence.output.token_ids == expected_output(prompt, 800 - len(prompt) + 1)


def test_a_conversation_is_healed_before_a_newer_prompt_that_stands_alone():
    harness = healing()
    answer(harness, opening := text(1, 50))
    answer(harness, second_turn := opening + PASSAGE + text(2, 20))
    answer(harness, alone := moved(3))
    assert heal_when_idle(harness).tokens.tolist() == second_turn
    assert heal_when_idle(harness).tokens.tolist() == alone
    assert heal_when_idle(harness) is None
    assert harness.run()["healed_requests"] == 2


def test_a_later_turn_replaces_the_heal_of_an_earlier_one():
    harness = healing()
    answer(harness, moved(1))
    answer(harness, moved(1) + text(2, 30))
    assert len(harness.scheduler.healer) == 1
    assert len(heal_when_idle(harness).tokens) == 360


def test_heals_of_prompts_that_stand_alone_evict_no_original_text():
    new_tokens = []
    for heal in False, True:
        chance, corpus = random.Random(0), [text(number, 150) for number in range(20)]
        harness = Harness(6500, heal=heal)
        for passage in corpus:
            harness.warm(passage)
        for number in range(40):
            passages = [token for passage in chance.sample(corpus, 4) for token in passage]
            answer(harness, text(900 + number, 10) + passages + text(500 + number, 20), 16)
            heal_when_idle(harness)
        new_tokens.append((stats := harness.run())["new_tokens"])
    assert new_tokens[1] <= 1.05 * new_tokens[0]
    assert stats["healed_requests"] > 30


def test_they_do_not_evict_a_healed_conversation_either():
    harness = healing(slots=3000)
    for number in range(12):
        answer(harness, moved(50 + number))
    answer(harness, opening := text(1, 50))
    answer(harness, second_turn := opening + PASSAGE + text(2, 20))
    while heal_when_idle(harness):
        pass
    assert answer(harness, second_turn + text(3, 10)).output.is_exact


def converse(harness, prompt, turns):
    for turn in range(turns):
        last = answer(harness, prompt := prompt + text(1000 + turn + len(prompt), 100), 8)
    return prompt, last


@pytest.mark.parametrize(("turns", "moves"), [(2, True), (10, False)])
def test_a_long_exact_conversation_does_not_move_a_short_passage(turns, moves):
    harness = Harness(50_000)
    harness.warm(PASSAGE)
    prompt, _ = converse(harness, [], turns)
    assert answer(harness, prompt + PASSAGE + text(1, 20)).output.is_exact != moves


def test_text_from_a_long_conversation_predicts_another_unless_it_saves_much():
    harness = Harness(50_000)
    converse(harness, PASSAGE, 10)
    assert answer(harness, moved(1)).output.is_exact
    converse(harness, manual := text(2, 9000), 10)
    assert not answer(harness, text(3, 10) + manual + text(4, 20)).output.is_exact


def test_a_dry_run_decides_as_the_request_will():
    harness, prompt = healing(), []
    for turn in range(10):
        answer(harness, prompt := prompt + text(1000 + turn, 20), 60)
    prompt += PASSAGE + text(1, 20)
    dry_run = harness.add(prompt, 60, Task.DRY_RUN, is_user_request=False)
    harness.run()
    assert (dry_run.output.is_exact, answer(harness, prompt).output.is_exact) == (False, False)


def test_one_pause_does_not_make_an_agent_look_idle():
    turns = [TurnCost(100, 8, seconds) for seconds in (0, 3600, 0)]
    assert TurnCost.typical(turns) == TurnCost(100, 8, 0)


def test_a_move_is_worth_more_where_it_will_be_healed_in_time():
    def worth(idle_seconds, heals):
        return is_worth_moving(300, 330, 10, TurnCost(100, 8, idle_seconds), (100, 1), heals)

    assert [worth(1000, False), worth(0, True), worth(1000, True)] == [False, False, True]


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_is_answered_rightly_and_all_heals_end(seed):
    chance = random.Random(seed)
    harness = healing(slots=chance.choice([900, 3000]), drafts=seed % 2, max_step_tokens=64)
    said, asked = [moved(0)], {}
    for number in range(30):
        prompt = chance.choice([moved(number), chance.choice(said)[:500] + text(number, 20)])
        said.append(prompt + (reply := expected_output(prompt, chance.choice([1, 30, 150]))))
        asked[harness.add(prompt, len(reply))] = reply
        for _ in range(chance.randrange(120)):
            plan = harness.scheduler.schedule()
            harness.execute(plan)
        if chance.random() < 0.15:
            harness.scheduler.abort(aborted := chance.choice(list(asked)))
            del asked[aborted]
    harness.run()
    while heal_when_idle(harness):
        pass
    assert [sequence.output.token_ids for sequence in asked] == [*asked.values()]
    assert not len(harness.scheduler.healer)
    assert harness.run()["healed_requests"]
