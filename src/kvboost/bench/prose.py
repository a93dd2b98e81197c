"""Real prose that every user has: Python's language reference, as `help()` shows it."""

import re
from functools import cache
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PASSAGE_TOKENS = 190


def paragraphs(topic: str) -> list[str]:
    """A topic's running text, without headings, code or tables."""
    blocks = re.split(r"\n\s*\n", topics[topic])
    prose = (block for block in blocks if re.match(r'[A-Z"]', block) and "\n " not in block)
    return [" ".join(block.split()) for block in prose if not re.search(r"\n[*=~-]{3}", block)]


def passages(tokenizer: "PreTrainedTokenizerBase", count: int) -> list[str]:
    """`count` passages of about PASSAGE_TOKENS tokens, of which no two share a paragraph."""
    words = " ".join(_all_paragraphs()).split()
    found: list[str] = []
    start = 0
    for end in range(len(words)):
        text = " ".join(words[start:end])
        if len(tokenizer.encode(text, add_special_tokens=False)) >= PASSAGE_TOKENS:
            found.append(text)
            start = end
            if len(found) == count:
                break
    return found


@cache
def sentences() -> list[str]:
    """Sentences of middling length, with no digits that could pass for a planted value."""
    every = (each for text in _all_paragraphs() for each in re.split(r"(?<=\.) (?=[A-Z])", text))
    return list(dict.fromkeys(s for s in every if re.fullmatch(r"[A-Z]\D{70,150}\.", s)))


def _all_paragraphs() -> list[str]:
    return list(dict.fromkeys(each for topic in sorted(topics) for each in paragraphs(topic)))
