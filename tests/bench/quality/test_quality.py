import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvboost
from kvboost.bench.quality.cases import Case, f1, value_scorer
from kvboost.bench.quality.questions import MultiHopQuestion, Passage, parse_multi_hop
from kvboost.bench.quality.run import Answer, source_hash
from kvboost.bench.quality.summary import Estimate, summarize_task
from kvboost.bench.quality.tasks import TASKS, TaskData, cases_of
from kvboost.options import Options

PASSAGES = [Passage(f"<passage {n}>", [(f"Q{n}?", "a")]) for n in range(20)]
QUESTIONS = [MultiHopQuestion(("a", "b"), f"Q{n}?", ("x", "y z")) for n in range(20)]
DATA = TaskData(PASSAGES, QUESTIONS, [f"prompt {n}" for n in range(20)])


def test_multi_hop_passages_has_the_same_prompts_over_a_corpus_of_its_own(tokenizer):
    names = "multi-hop", "multi-hop-passages"
    (alone,), (led_in,) = (cases_of(name, "test", 1, DATA, tokenizer) for name in names)
    assert (led_in.prompt, led_in.seen) == (alone.prompt, alone.seen)
    assert (alone.are_passages, led_in.are_passages) == (False, True)
    assert led_in.corpus != alone.corpus


def test_a_multi_hop_case_caches_each_passage_alone_and_takes_any_answer(tokenizer):
    (case,) = cases_of("multi-hop", "test", 1, DATA, tokenizer)
    assert (case.seen, "Q10?" in case.prompt) == (("a", "b"), True)
    assert [case.score(answer, "") for answer in ("x", "y z", "w")] == [1, 1, 0]


@pytest.mark.parametrize(
    "line", ["[1]", '{"passages": "a", "question": "q", "answers": ["a"]}', "5"]
)
def test_a_malformed_multi_hop_question_is_named(line):
    with pytest.raises(kvboost.PromptError, match="f, line 1: expected a list"):
        parse_multi_hop(line, "f")


def test_f1_ignores_case_articles_and_punctuation():
    assert f1("The Panthers.", "panthers") == 1
    assert f1("red red car", "a red bus") == pytest.approx(0.4)
    assert f1("", "bus") == 0


def test_a_value_must_stand_whole_and_without_wrong_ones():
    score = value_scorer(["12", "34"], ["12", "34", "56"])
    assert [score(each, "") for each in ("34, 12.", "12", "123 34", "12 34 56")] == [1, 0, 0, 0]


def test_the_interval_is_that_of_the_mean():
    estimate = Estimate.of([0, 1] * 50, range(100))
    assert (estimate.mean, estimate.low, estimate.high) == pytest.approx((0.5, 0.4, 0.6), abs=0.011)


def test_cases_of_one_context_count_as_one():
    alone = Estimate.of([0, 1] * 10, range(20))
    assert Estimate.of([0, 1] * 50, [*range(20)] * 5) == alone


def test_a_share_of_all_is_not_certain():
    estimate = Estimate.of_share([True] * 20, range(20))
    assert (estimate.low, estimate.high) == pytest.approx((0.839, 1), abs=0.001)


def test_every_question_is_asked_once_and_beside_its_passage(tokenizer):
    passages = [
        Passage(f"<passage {n}>", [(f"Q{n}.{k}?", "a") for k in range(n % 3)]) for n in range(40)
    ]
    cases = cases_of("qa", "test", 999, TaskData(passages), tokenizer)
    asked = [(each.text, question) for each in passages[20:] for question, _ in each.questions]
    assert len(cases) == len(asked)
    for passage, question in asked:
        (prompt,) = [case.prompt for case in cases if question in case.prompt]
        assert (prompt.count(passage), prompt.count("<passage")) == (1, 6)


def test_differences_are_paired_and_stale_answers_exclude_those_of_a_full_prefill():
    cases = [Case("", (), "", value_scorer(["new"]), stale="old", context=n) for n in range(3)]
    given = [Answer(text, False, 0, 0, 0, 0) for text in ("old", "old", "new")]
    evaluator = SimpleNamespace(
        references=lambda *_: [SimpleNamespace(text=text) for text in ("old", "new", "new")],
        answers=lambda *_: given,
        quantized_agreements=lambda *_: [],
    )
    (row,) = summarize_task(evaluator, "task", cases, [Options()], 0)
    assert (row.stale, row.difference.mean, row.difference.high) == (1, pytest.approx(-1 / 3), 0)


def test_saved_answers_go_stale_when_the_source_that_decides_them_changes(tmp_path):
    only_source = shutil.ignore_patterns("__pycache__", "*.so")
    root = shutil.copytree(Path(kvboost.__file__).parent, tmp_path / "kvboost", ignore=only_source)

    def changes_hash(name):
        before = source_hash(root)
        (root / name).write_bytes((root / name).read_bytes() + b"\n")
        return source_hash(root) != before

    assert all(map(changes_hash, ["step.py", "rope.py", "chat/prompts.py", "reuse/repair.py"]))
    assert all(map(changes_hash, ["api/replay.py", "options.py", "kernels/csrc/move.h"]))
    assert not changes_hash("cli/warm.py")


@pytest.mark.parametrize("task", TASKS)
def test_cases_are_repeatable_and_the_splits_share_nothing(task, tokenizer):
    def prompts(split, count):
        return [case.prompt for case in cases_of(task, split, count, DATA, tokenizer)]

    tune, test = prompts("tune", 9), prompts("test", 9)
    assert prompts("test", 3) == test[:3]
    assert not set(tune) & set(test)
    assert not any(each.text in "".join(tune) and each.text in "".join(test) for each in PASSAGES)
