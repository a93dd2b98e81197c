"""One prompt of the quality benchmark, and how its answer is scored."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """`prompt` is asked of a cache that has read `seen`, apart from cases of other `corpus`."""

    corpus: str
    seen: tuple[str, ...]
    prompt: str
    score: Callable[[str, str], float]  # of an answer, given the full read's; from 0 to 1
    reply_tokens: int = 16
    stop: tuple[str, ...] = ("\n",)
    stale: str | None = None  # a value that only the cached text has
    context: int = 0  # cases of one corpus and context are alike, and count as one in intervals


class Writer:
    """Writes a chat as the model's template does, with the first words of the reply given."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def __call__(self, header: str, parts: Sequence[str], opening: str = "") -> str:
        body = "\n\n".join(parts)
        if not self.tokenizer.chat_template:
            return f"{header}\n\n{body}\n{opening}"
        chat = [{"role": "system", "content": header}, {"role": "user", "content": body}]
        text = self.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return f"{text}{opening}"


def f1(answer: str, expected: str) -> float:
    """Over words, without case, punctuation and articles, as SQuAD scores."""
    ours, theirs = _words(answer), _words(expected)
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def names(value: str, answer: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer, re.IGNORECASE))


def overlaps(expected: str) -> Callable[[str, str], float]:
    return lambda answer, _: f1(answer, expected)


def gives(values: Sequence[str], wrong: Sequence[str] = ()) -> Callable[[str, str], float]:
    """All of `values`, and none of the others in `wrong`."""
    return lambda answer, _: all(
        names(each, answer) == (each in values) for each in (*values, *wrong)
    )


def _words(text: str) -> Counter[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))
