"""The tasks of the quality benchmark, by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any, TypeVar

from kvboost.bench.quality import code, datasets, facts, passage_qa
from kvboost.bench.quality.cases import Case, PromptFormatter
from kvboost.bench.quality.questions import MultiHopQuestion, Passage
from kvboost.chat.prompts import Prompt

ON_PASSAGES = {
    "qa": passage_qa.qa,
    "warmed": passage_qa.warmed,
    "warmed-passages": passage_qa.warmed_passages,
    "same-passages": passage_qa.same_passages,
    "question-first": passage_qa.question_first,
    "new-between": passage_qa.new_between,
    "summary": passage_qa.summary,
}
GENERATED = {
    "keys": facts.keys,
    "two-passages": facts.two_passages,
    "changed-header": facts.changed_header,
    "changed-passage": facts.changed_passage,
    "completion": code.completion,
    "bug": code.planted_bug,
}
MULTI_HOP, MULTI_HOP_PASSAGES, TRACE = "multi-hop", "multi-hop-passages", "trace"
TASKS = (*ON_PASSAGES, *GENERATED, MULTI_HOP, MULTI_HOP_PASSAGES, TRACE)
SPLITS = ("tune", "test")

Item = TypeVar("Item")


@dataclass(frozen=True)
class TaskData:
    """What the tasks that are not generated were given."""

    passages: Sequence[Passage] = ()
    multi_hop: Sequence[MultiHopQuestion] = ()
    trace: Sequence[Prompt] = ()


def cases_of(task: str, split: str, count: int, data: TaskData, tokenizer: Any) -> list[Case]:
    """Return the first `count` cases of a task. A larger `count` starts with the same cases.

    The `tune` split uses the first half of a file, and `test` uses the second.
    """

    def half(items: Sequence[Item]) -> Sequence[Item]:
        return items[: len(items) // 2] if split == "tune" else items[len(items) // 2 :]

    format_prompt = PromptFormatter(tokenizer)
    # The tasks on passages share a seed, so that they ask the same questions in the same contexts.
    rng = Random(f"{split} {task in ON_PASSAGES or task}")
    if task in GENERATED:
        cases = GENERATED[task](format_prompt, rng)
    elif task in ON_PASSAGES:
        cases = ON_PASSAGES[task](passage_qa.PassageSet(half(data.passages), format_prompt, rng))
    elif task in (MULTI_HOP, MULTI_HOP_PASSAGES):
        cases = datasets.multi_hop(half(data.multi_hop), format_prompt, task != MULTI_HOP)
    else:
        cases = datasets.trace(half(data.trace))
    return list(islice(cases, count))
