"""The tasks of the quality benchmark, by name."""

from collections.abc import Sequence
from itertools import islice
from random import Random
from typing import Any

from kvboost.bench.quality import code, facts, passage_qa
from kvboost.bench.quality.cases import Case, PromptFormatter
from kvboost.bench.questions import Passage

ON_PASSAGES = {
    "qa": passage_qa.qa,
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
TASKS = (*ON_PASSAGES, *GENERATED)
SPLITS = ("tune", "test")


def cases_of(
    task: str, split: str, count: int, passages: Sequence[Passage], tokenizer: Any
) -> list[Case]:
    """Return the first `count` cases of a task. A larger `count` starts with the same cases.

    The `tune` split uses the first half of the passages, and `test` uses the second.
    """
    format_prompt, rng = (
        PromptFormatter(tokenizer),
        Random(f"{split} {task in ON_PASSAGES or task}"),
    )
    if task in GENERATED:
        return list(islice(GENERATED[task](format_prompt, rng), count))
    half = len(passages) // 2
    split_passages = passages[:half] if split == "tune" else passages[half:]
    return list(
        islice(ON_PASSAGES[task](passage_qa.PassageSet(split_passages, format_prompt, rng)), count)
    )
