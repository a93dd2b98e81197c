"""Retrieval-augmented generation (RAG) over the Python manual.

Each question retrieves passages in a different order, so prefix caching does not help. The KV of a
passage from any earlier prompt is moved to its new position instead of being prefilled again. That
reuse is approximate.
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
    """Return the `count` passages that score highest under BM25."""
    term_counts = {passage: words(passage) for passage in passages}
    document_counts = Counter(word for counts in term_counts.values() for word in counts)
    mean_length = sum(counts.total() for counts in term_counts.values()) / len(passages)

    def score(passage: str) -> float:
        counts = term_counts[passage]
        damping = 1.2 * (0.25 + 0.75 * counts.total() / mean_length)
        return sum(
            math.log(len(passages) / document_counts[word])
            * counts[word]
            / (counts[word] + damping)
            for word in words(question) & counts
        )

    return sorted(passages, key=score, reverse=True)[:count]


def run(engine: KVBoost) -> None:
    paragraphs = (
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    )
    passages = sorted({paragraph for paragraph in paragraphs if 120 < len(paragraph) < 600})

    for question in QUESTIONS:
        context = "\n\n".join(retrieve(question, passages, 6))
        content = f"{context}\n\nAnswer in one sentence. {question}"
        ask(engine, [{"role": "user", "content": content}], question)
