"""Tasks on a file's passages, which were cached in other company and order."""

from collections.abc import Iterator, Sequence
from random import Random

from kvboost.bench import prose
from kvboost.bench.quality.cases import Case, Writer, f1, overlaps
from kvboost.bench.questions import Passage

PER_PROMPT = 6
HEADER = "Answer the question from the passages, in as few words as possible."
OPENING = 'The short answer is "'
STOP = ('"', "\n")


class Library:
    """Passages, each of which is read once, in a prompt with five others."""

    def __init__(self, passages: Sequence[Passage], write: Writer, chance: Random) -> None:
        self.write, self.chance = write, chance
        self._texts = list(dict.fromkeys(passage.text for passage in passages))
        self._asked = [(each.text, *pair) for each in passages for pair in each.questions]
        chance.shuffle(self._texts)
        chance.shuffle(self._asked)
        self._read_in: dict[str, str] = {}
        for start in range(0, len(self._texts), PER_PROMPT):
            group = self._texts[start : start + PER_PROMPT]
            prompt = write(HEADER, [*group, "Question: What is this about?"], OPENING)
            self._read_in |= dict.fromkeys(group, prompt)

    def retrievals(self, count: int) -> Iterator[tuple[list[str], str, str]]:
        """`count` passages, a question on one of them, and its answer."""
        for text, question, answer in self._asked:
            others = [each for each in self._texts if each != text]
            texts = [text, *self.chance.sample(others, min(count - 1, len(others)))]
            self.chance.shuffle(texts)
            yield texts, f"Question: {question}", answer

    def seen(self, texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._read_in[text] for text in texts))

    def case(self, texts: Sequence[str], parts: Sequence[str], answer: str) -> Case:
        prompt = self.write(HEADER, parts, OPENING)
        return Case("passages", self.seen(texts), prompt, overlaps(answer), stop=STOP)


def qa(library: Library) -> Iterator[Case]:
    for texts, question, answer in library.retrievals(PER_PROMPT):
        yield library.case(texts, [*texts, question], answer)


def question_first(library: Library) -> Iterator[Case]:
    for texts, question, answer in library.retrievals(PER_PROMPT):
        yield library.case(texts, [question, *texts], answer)


def new_between(library: Library) -> Iterator[Case]:
    """Two passages that were never seen stand among four that were."""
    unseen = prose.passages(library.write.tokenizer, 12)
    for texts, question, answer in library.retrievals(PER_PROMPT - 2):
        parts = [*texts[:2], *library.chance.sample(unseen, 2), *texts[2:], question]
        yield library.case(texts, parts, answer)


def summary(library: Library) -> Iterator[Case]:
    """No summary is the right one, so it is scored against the full read's."""
    for texts, _, _ in library.retrievals(4):
        parts = [*texts, "Summarize each of the four passages above, in order."]
        prompt = library.write("You write accurate summaries.", parts)
        yield Case("passages", library.seen(texts), prompt, f1, reply_tokens=200, stop=())
