"""A case of the quality benchmark, and the functions that score its answer."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvboost.chat.prompts import Prompt


@dataclass(frozen=True)
class Case:
    """One prompt, the texts that are cached before it runs, and how its answer is scored.

    The texts in `seen` are warmed in the namespace of `corpus`, so corpora share no KV.
    """

    corpus: str
    seen: tuple[str, ...]
    prompt: Prompt
    score: Callable[[str, str], float]  # (answer, full prefill's answer) -> 0 to 1
    output_tokens: int = 16
    stop: tuple[str, ...] = ("\n",)
    stale: str | None = None  # a value that only the cached text has
    context: int = 0  # cases of one corpus and context are resampled together in the bootstrap
    is_of_trace: bool = False  # its KV is cached for the cases after it
    are_passages: bool = False  # the texts in `seen` are warmed with `passage=True`


class PromptFormatter:
    """Formats a prompt with the model's chat template, and appends the response's first words."""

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
    """Return the word-level F1 score, ignoring case, punctuation and articles as SQuAD does."""
    answer_words, expected_words = _words(answer), _words(expected)
    total = answer_words.total() + expected_words.total()
    return 2 * (answer_words & expected_words).total() / total if total else 1.0


def mentions(value: str, answer: str) -> bool:
    """Return whether `answer` contains `value` as a whole word, in any case."""
    return bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", answer, re.IGNORECASE))


def f1_scorer(expected: str) -> Callable[[str, str], float]:
    """Return a scorer that gives an answer's F1 against `expected`."""
    return lambda answer, _: f1(answer, expected)


def value_scorer(values: Sequence[str], wrong: Sequence[str] = ()) -> Callable[[str, str], float]:
    """Return a scorer that requires all of `values`, and none of the other values in `wrong`."""
    return lambda answer, _: all(
        mentions(value, answer) == (value in values) for value in (*values, *wrong)
    )


def _words(text: str) -> Counter[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))
