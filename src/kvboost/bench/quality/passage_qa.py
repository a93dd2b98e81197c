"""Tasks on a file's passages, which were cached in other prompts and in a different order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, islice
from random import Random
from typing import TypeVar

from kvboost.bench import prose
from kvboost.bench.quality.cases import Case, PromptFormatter, f1, f1_scorer
from kvboost.bench.quality.questions import Passage

PER_PROMPT = 6
HEADER = "Answer the question from the passages, in as few words as possible."
OPENING = 'The short answer is "'
STOP = ('"', "\n")

T = TypeVar("T")


@dataclass(frozen=True)
class Retrieval:
    """A question, its answer, and the passages that are retrieved for it."""

    context: int  # retrievals of one context have the same passages in the same order
    texts: list[str]
    question: str
    answer: str


class PassageSet:
    """A set of passages, each of which is cached once, in a prompt with five others."""

    def __init__(
        self, passages: Sequence[Passage], format_prompt: PromptFormatter, rng: Random
    ) -> None:
        self.format_prompt, self.rng = format_prompt, rng
        self._questions: dict[str, list[tuple[str, str]]] = {}
        for passage in passages:
            self._questions.setdefault(passage.text, []).extend(passage.questions)
        self._cached_prompts: dict[str, str] = {}
        for group in self._random_groups(list(self._questions), PER_PROMPT):
            prompt = format_prompt(HEADER, [*group, "Question: What is this about?"], OPENING)
            self._cached_prompts |= dict.fromkeys(group, prompt)

    def retrievals(self, size: int) -> Iterator[Retrieval]:
        """Yield each question once, in contexts of `size` passages.

        A context gets one question for each of its passages, except those that only fill it up.
        """
        remaining = {text: self._shuffled(questions) for text, questions in self._questions.items()}
        contexts = count()
        while unasked := [text for text, questions in remaining.items() if questions]:
            for targets in self._random_groups(unasked, size):
                others = (text for text in self._shuffled(list(remaining)) if text not in targets)
                texts = self._shuffled([*targets, *islice(others, size - len(targets))])
                context = next(contexts)
                for text in targets:
                    question, answer = remaining[text].pop()
                    yield Retrieval(context, texts, f"Question: {question}", answer)

    def seen(self, texts: Sequence[str]) -> tuple[str, ...]:
        """Return the prompts to warm so that all of `texts` are cached."""
        return tuple(dict.fromkeys(self._cached_prompts[text] for text in texts))

    def case(self, retrieval: Retrieval, parts: Sequence[str]) -> Case:
        prompt, score = self.format_prompt(HEADER, parts, OPENING), f1_scorer(retrieval.answer)
        seen = self.seen(retrieval.texts)
        return Case("passages", seen, prompt, score, stop=STOP, context=retrieval.context)

    def _shuffled(self, items: list[T]) -> list[T]:
        return self.rng.sample(items, len(items))

    def _random_groups(self, texts: list[str], size: int) -> list[list[str]]:
        """Shuffle `texts`, and split them into groups of `size`."""
        texts = self._shuffled(texts)
        return [texts[start : start + size] for start in range(0, len(texts), size)]


def qa(passage_set: PassageSet) -> Iterator[Case]:
    """Yield cases with six cached passages, followed by a question about one of them."""
    for retrieval in passage_set.retrievals(PER_PROMPT):
        yield passage_set.case(retrieval, [*retrieval.texts, retrieval.question])


def warmed(passage_set: PassageSet) -> Iterator[Case]:
    """Yield the prompts of `qa`, with each passage cached alone, as `kvboost warm` caches files."""
    for retrieval in passage_set.retrievals(PER_PROMPT):
        case = passage_set.case(retrieval, [*retrieval.texts, retrieval.question])
        yield replace(case, corpus="warmed", seen=tuple(retrieval.texts))


def warmed_passages(passage_set: PassageSet) -> Iterator[Case]:
    """Yield the cases of `warmed`, with each passage cached as `kvboost warm --passages` does."""
    for case in warmed(passage_set):
        yield replace(case, corpus="warmed passages", are_passages=True)


def same_passages(passage_set: PassageSet) -> Iterator[Case]:
    """Yield the prompts of `qa`, with their passages cached in the same order.

    Nothing moves, so only KV quantization can lose accuracy.
    """
    for retrieval in passage_set.retrievals(PER_PROMPT):
        seen = passage_set.format_prompt(HEADER, [*retrieval.texts, "Question:"], OPENING)
        yield replace(
            passage_set.case(retrieval, [*retrieval.texts, retrieval.question]),
            corpus="same",
            seen=(seen,),
        )


def question_first(passage_set: PassageSet) -> Iterator[Case]:
    """Yield the cases of `qa`, with the question before the passages."""
    for retrieval in passage_set.retrievals(PER_PROMPT):
        yield passage_set.case(retrieval, [retrieval.question, *retrieval.texts])


def new_between(passage_set: PassageSet) -> Iterator[Case]:
    """Yield cases with two uncached passages in the middle of four cached ones."""
    uncached = prose.passages(passage_set.format_prompt.tokenizer, 12)
    for retrieval in passage_set.retrievals(PER_PROMPT - 2):
        new = Random(retrieval.context).sample(uncached, 2)
        yield passage_set.case(
            retrieval, [*retrieval.texts[:2], *new, *retrieval.texts[2:], retrieval.question]
        )


def summary(passage_set: PassageSet) -> Iterator[Case]:
    """Yield cases that summarize four passages.

    There is no reference summary, so each is scored against that of a full prefill.
    """
    for context, group in groupby(passage_set.retrievals(4), lambda retrieval: retrieval.context):
        texts = next(group).texts
        parts = [*texts, "Summarize each of the four passages above, in order."]
        prompt = passage_set.format_prompt("You write accurate summaries.", parts)
        yield Case("passages", passage_set.seen(texts), prompt, f1, 200, stop=(), context=context)
