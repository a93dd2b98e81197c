"""The tasks by name."""

from collections.abc import Sequence
from itertools import islice
from random import Random
from typing import Any

from kvboost.bench.quality import code, facts, reading
from kvboost.bench.quality.cases import Case, Writer
from kvboost.bench.questions import Passage

ON_PASSAGES = {
    "qa": reading.qa,
    "same-passages": reading.same_passages,
    "question-first": reading.question_first,
    "new-between": reading.new_between,
    "summary": reading.summary,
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
    """The first half of the passages is for tuning. More cases begin with the same ones."""
    write, chance = Writer(tokenizer), Random(f"{split} {task in ON_PASSAGES or task}")
    if task in GENERATED:
        return list(islice(GENERATED[task](write, chance), count))
    half = len(passages) // 2
    own = passages[:half] if split == "tune" else passages[half:]
    return list(islice(ON_PASSAGES[task](reading.Library(own, write, chance)), count))
