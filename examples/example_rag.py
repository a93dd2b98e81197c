"""Retrieval over Python's own manual.

Each question brings passages in its own order, so prompts share no prefix. A passage that any
earlier prompt held is moved to its new place instead of being read again. That is approximate.
"""

import math
import re
from collections import Counter
from pydoc_data.topics import topics

from compare import ask

from kvboost import KVBoost

QUESTIONS = (
    "Which statement terminates the nearest enclosing loop?",
    "Which statement continues with the next cycle of the nearest enclosing loop?",
    "Which of break and continue terminates the nearest enclosing loop?",
)


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))


def retrieve(question: str, passages: list[str], count: int) -> list[str]:
    """The best by BM25."""
    counted = {passage: words(passage) for passage in passages}
    spread = Counter(word for own in counted.values() for word in own)
    usual = sum(own.total() for own in counted.values()) / len(passages)

    def score(passage: str) -> float:
        own = counted[passage]
        damping = 1.2 * (0.25 + 0.75 * own.total() / usual)
        return sum(
            math.log(len(passages) / spread[word]) * own[word] / (own[word] + damping)
            for word in words(question) & own
        )

    return sorted(passages, key=score, reverse=True)[:count]


def run(engine: KVBoost) -> None:
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    passages = sorted({each for each in paragraphs if 120 < len(each) < 600})

    for question in QUESTIONS:
        context = "\n\n".join(retrieve(question, passages, 6))
        content = f"{context}\n\nAnswer in one sentence. {question}"
        ask(engine, [{"role": "user", "content": content}], question)
