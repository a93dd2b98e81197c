"""Benchmark text that needs no download: Python's language reference, as `help()` shows it."""

import re
from functools import cache
from pydoc_data.topics import topics
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PASSAGE_TOKENS = 190


def paragraphs(topic: str) -> list[str]:
    """Return the paragraphs of a help topic, without its headings, code and tables."""
    blocks = re.split(r"\n\s*\n", topics[topic])
    prose = (block for block in blocks if re.match(r'[A-Z"]', block) and "\n " not in block)
    return [" ".join(block.split()) for block in prose if not re.search(r"\n[*=~-]{3}", block)]


def passages(tokenizer: "PreTrainedTokenizerBase", count: int) -> list[str]:
    """Return up to `count` passages of about `PASSAGE_TOKENS` tokens, which do not overlap."""
    words = " ".join(_all_paragraphs()).split()
    collected: list[str] = []
    start = 0
    for end in range(len(words)):
        text = " ".join(words[start:end])
        if len(tokenizer.encode(text, add_special_tokens=False)) >= PASSAGE_TOKENS:
            collected.append(text)
            start = end
            if len(collected) == count:
                break
    return collected


@cache
def sentences() -> list[str]:
    """Return distinct sentences of medium length.

    They have no digits, which could be mistaken for a value that a quality task has planted.
    """
    candidates = (
        sentence for text in _all_paragraphs() for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)
    )
    return list(dict.fromkeys(s for s in candidates if re.fullmatch(r"[A-Z]\D{70,150}\.", s)))


@cache
def _all_paragraphs() -> list[str]:
    return list(
        dict.fromkeys(paragraph for topic in sorted(topics) for paragraph in paragraphs(topic))
    )
