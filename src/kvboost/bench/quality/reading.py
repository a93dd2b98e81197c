"""Tasks on a file's passages, which were cached in other company and order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, islice
from random import Random
from typing import TypeVar

from kvboost.bench import prose
from kvboost.bench.quality.cases import Case, Writer, f1, overlaps
from kvboost.bench.questions import Passage

PER_PROMPT = 6
HEADER = "Answer the question from the passages, in as few words as possible."
OPENING = 'The short answer is "'
STOP = ('"', "\n")

T = TypeVar("T")


@dataclass(frozen=True)
class Retrieval:
    context: int  # retrievals of one context have the same passages in the same order
    texts: list[str]
    question: str
    answer: str


class Library:
    """Passages, each of which is read once, in a prompt with five others."""

    def __init__(self, passages: Sequence[Passage], write: Writer, chance: Random) -> None:
        self.write, self.chance = write, chance
        self._questions: dict[str, list[tuple[str, str]]] = {}
        for passage in passages:
            self._questions.setdefault(passage.text, []).extend(passage.questions)
        self._read_in: dict[str, str] = {}
        for group in self._dealt(list(self._questions), PER_PROMPT):
            prompt = write(HEADER, [*group, "Question: What is this about?"], OPENING)
            self._read_in |= dict.fromkeys(group, prompt)

    def retrievals(self, size: int) -> Iterator[Retrieval]:
        """Each question once. A context of `size` passages has a question on each of them."""
        left = {text: self._shuffled(own) for text, own in self._questions.items()}
        contexts = count()
        while unasked := [text for text, own in left.items() if own]:
            for asked in self._dealt(unasked, size):
                others = (text for text in self._shuffled(list(left)) if text not in asked)
                texts = self._shuffled([*asked, *islice(others, size - len(asked))])
                context = next(contexts)
                for text in asked:
                    question, answer = left[text].pop()
                    yield Retrieval(context, texts, f"Question: {question}", answer)

    def seen(self, texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._read_in[text] for text in texts))

    def case(self, found: Retrieval, parts: Sequence[str]) -> Case:
        prompt, score = self.write(HEADER, parts, OPENING), overlaps(found.answer)
        seen = self.seen(found.texts)
        return Case("passages", seen, prompt, score, stop=STOP, context=found.context)

    def _shuffled(self, items: list[T]) -> list[T]:
        return self.chance.sample(items, len(items))

    def _dealt(self, texts: list[str], size: int) -> list[list[str]]:
        texts = self._shuffled(texts)
        return [texts[start : start + size] for start in range(0, len(texts), size)]


def qa(library: Library) -> Iterator[Case]:
    for found in library.retrievals(PER_PROMPT):
        yield library.case(found, [*found.texts, found.question])


def same_passages(library: Library) -> Iterator[Case]:
    """The prompts of `qa`, cached as they stand. Nothing moves, so only quantizing can lose."""
    for found in library.retrievals(PER_PROMPT):
        seen = library.write(HEADER, [*found.texts, "Question:"], OPENING)
        yield replace(
            library.case(found, [*found.texts, found.question]), corpus="same", seen=(seen,)
        )


def question_first(library: Library) -> Iterator[Case]:
    for found in library.retrievals(PER_PROMPT):
        yield library.case(found, [found.question, *found.texts])


def new_between(library: Library) -> Iterator[Case]:
    """Two passages that were never seen stand among four that were."""
    unseen = prose.passages(library.write.tokenizer, 12)
    for found in library.retrievals(PER_PROMPT - 2):
        new = Random(found.context).sample(unseen, 2)
        yield library.case(found, [*found.texts[:2], *new, *found.texts[2:], found.question])


def summary(library: Library) -> Iterator[Case]:
    """No summary is the right one, so it is scored against the full read's."""
    for context, group in groupby(library.retrievals(4), lambda found: found.context):
        texts = next(group).texts
        parts = [*texts, "Summarize each of the four passages above, in order."]
        prompt = library.write("You write accurate summaries.", parts)
        yield Case("passages", library.seen(texts), prompt, f1, 200, stop=(), context=context)
