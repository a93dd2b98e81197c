"""The demo: four prompts, each answered with the cache and without."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

from kvboost.api import KVBoost
from kvboost.bench.prose import paragraphs
from kvboost.chat.prompts import Prompt
from kvboost.options import GenerationMode
from kvboost.results import GenerationResult

TOPICS = ("assert", "break", "continue", "del", "global", "lambda", "pass", "return", "while")
INSTRUCTION = "Answer from the manual, in one short sentence."
REPLY_TOKENS = 48


@dataclass(frozen=True)
class Scene:
    title: str
    question: str
    cached: GenerationResult
    uncached: GenerationResult


def play(engine: KVBoost) -> Iterator[Scene]:
    manual = [" ".join(paragraphs(topic)[:4]) for topic in TOPICS]
    shuffled = random.Random(1).sample(manual, len(manual))
    stamped = f"It is 14:02 on Tuesday. {INSTRUCTION}"
    script = [
        ("Cold", INSTRUCTION, manual, 'What happens when a "pass" statement is executed?'),
        (
            "Same document",
            INSTRUCTION,
            manual,
            "What are assert statements a convenient way to do?",
        ),
        ("Changed header", stamped, manual, "What are lambda expressions used to create?"),
        ("Shuffled passages", INSTRUCTION, shuffled, 'What is the "while" statement used for?'),
    ]
    engine.generate("Warm up " * 32, 2, GenerationMode.BASELINE)
    for title, header, passages, question in script:
        body = "\n\n".join([*passages, f"Question: {question}"])
        prompt: Prompt = f"{header}\n\n{body}\nAnswer:"
        if engine.tokenizer.chat_template:
            prompt = [{"role": "user", "content": f"{header}\n\n{body}"}]
        uncached = engine.generate(prompt, REPLY_TOKENS, GenerationMode.BASELINE, stop="\n")
        yield Scene(title, question, engine.generate(prompt, REPLY_TOKENS, stop="\n"), uncached)
