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


def records(question, opening=(7, 8, 9)):
    """Four spans of distinct tokens, each with a phrase in its middle, and a common token."""
    tokens = np.arange(1000, 1420)
    tokens[3::10] = 1
    for start in (50, 150, 250, 350):
        tokens[start : start + len(opening)] = opening
    tokens[410] = question
    return tokens


@pytest.mark.parametrize(
    ("tokens", "options", "extra"),
    [
        (records(8), {}, True),
        (records(9), {}, False),  # punctuation
        (records(5), {}, False),  # it asks about something else
        (records(1, (7, 1, 9)), {}, False),  # a common word
        (records(8, (8,)), {}, False),  # a word that recurs, but no phrase
        (records(8), {"recompute_strategy": "cacheblend"}, False),
    ],
)
def test_look_alike_records_that_are_asked_about_are_all_repaired(tokens, options, extra):
    move_plan = plan([(start, start + 100) for start in range(0, 400, 100)], 420)
    selection = Selection(move_plan, tokens, Options(**options), token_text)
    around = {start + offset for start in (51, 151, 251, 351) for offset in range(-8, 9)}
    assert (around <= set(selection.certain())) == extra
    assert len(selection.chosen()) == 60 + extra * len(around)


@pytest.mark.parametrize("line_break", [True, False])
def test_records_that_moved_together_count_if_they_stand_on_separate_lines(line_break):
    tokens = records(8)
    tokens[100] = 10 if line_break else 11
    selection = Selection(plan([(0, 200), (200, 400)], 420), tokens, Options(), token_text)
    assert ({51, 151, 251, 351} <= set(selection.certain())) == line_break


def test_a_question_before_the_text_marks_records_too():
    tokens = records(5)
    tokens[2] = 8
    selection = Selection(
        plan([(10, 100), (100, 200), (200, 300), (300, 400)], 420), tokens, Options(), token_text
    )
    assert {51, 151, 251, 351} <= set(selection.certain())
