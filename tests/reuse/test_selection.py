import numpy as np
import pytest

from kvboost.cache.index import Match
from kvboost.options import Options
from kvboost.reuse import Selection, plan_moves


def token_text(token):
    return {9: ",", 10: "\n"}.get(token, "word")


def plan(spans, length, start=0):
    return plan_moves([Match(a, b, np.arange(a, b), 1000, []) for a, b in spans], start, length)


@pytest.mark.parametrize(("end", "question"), [(500, 484), (470, 470), (300, 436)])
def test_the_question_is_the_last_16_to_64_rows(end, question):
    move_plan = plan([(10, end)], 500)
    assert move_plan.question.tolist() == list(range(question, 500))
    assert move_plan.targets.tolist() == list(range(10, min(end, 484)))


def test_text_is_not_moved_to_save_little():
    assert plan([(10, 40)], 60) is None
    assert plan([(10, 200)], 2000) is None
    assert plan([(1810, 1980)], 2000, start=1800) is not None


def test_seams_take_the_smaller_part_and_the_question_chooses_the_rest():
    selection = Selection(plan([(10, 110), (120, 220)], 240), np.arange(240), Options(), token_text)
    wanted = list(range(150, 170))
    mass = np.zeros((2, 3, len(selection.scorer.scoring_pass.visible)))
    mass[1, 2, np.searchsorted(selection.scorer.scoring_pass.visible, wanted)] = 1
    selection.scorer.observe(np.array([238, 239]), mass)
    assert selection.chosen().tolist() == [*range(10, 15), *range(120, 125), *wanted]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"recompute_ratio": 0}, 0),
        ({"recompute_ratio": 1}, 200),
        ({"recompute_strategy": "none"}, 0),
    ],
)
def test_no_scoring_pass_is_run_when_there_is_no_choice(options, count):
    selection = Selection(plan([(10, 210)], 240), np.arange(240), Options(**options), token_text)
    assert (selection.scorer, len(selection.chosen())) == (None, count)


PHRASES = 50, 150, 250, 350
FOUR_SPANS = [(start, start + 100) for start in range(0, 400, 100)]
RECORDS = {start + offset for start in PHRASES for offset in range(-9, 12)}


def chosen(attended, phrase=(7, 8, 6), places=PHRASES, spans=FOUR_SPANS, **options):
    """Select among distinct tokens with a recurring phrase. The earliest tokens score next best."""
    tokens = np.arange(1000, 1420)
    for start in places:
        tokens[start : start + len(phrase)] = phrase
    selection = Selection(plan(spans, 420), tokens, Options(**options), token_text)
    selection.scorer.scores[:] = np.isin(selection.plan.targets, attended) - np.linspace(
        0, 0.1, len(selection.plan.targets)
    )
    return set(selection.chosen().tolist())


@pytest.mark.parametrize("offset", [0, 2, 3])
def test_all_records_are_repaired_if_the_question_attends_to_most_of_them(offset):
    repaired = chosen([start + offset for start in PHRASES[:3]])
    assert repaired >= RECORDS
    assert len(repaired - RECORDS) <= 60


@pytest.mark.parametrize(
    "case",
    [
        {"attended": PHRASES[:1]},
        {"attended": [start + 4 for start in PHRASES]},
        {"attended": PHRASES, "phrase": (9, 10, 8)},  # separators
        {"attended": PHRASES, "phrase": (7, 8)},
        {"attended": PHRASES, "places": PHRASES[:2]},
        {"attended": PHRASES, "spans": [(0, 400)]},  # their order is as it was
        {"attended": PHRASES, "recompute_strategy": "cacheblend"},
    ],
)
def test_other_repeated_text_gets_no_more_than_the_ratio(case):
    assert len(chosen(**case)) == 60


def test_a_phrase_that_recurs_mostly_in_new_text_marks_no_records():
    assert len(chosen(PHRASES, spans=[(0, 140), (260, 400)])) == 42


@pytest.mark.parametrize(
    ("origin", "options", "budget"),
    [
        (1, {}, 45),
        (1, {"recompute_ratio": 0.9}, 200),
        (30, {}, 30),
        (1, {"calibration": "file"}, 30),
        (1, {"recompute_strategy": "selective"}, 30),
    ],
)
def test_text_that_was_cached_alone_and_moved_far_counts_twice(origin, options, budget):
    matches = [Match(a, a + 100, np.arange(100), origin, []) for a in (10, 110)]
    selection = Selection(
        plan_moves(matches, 0, 240), np.arange(240), Options(**options), token_text
    )
    assert selection.budget == budget
