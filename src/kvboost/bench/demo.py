"""The demo: four prompts, each answered with the cache and with a full prefill."""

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
OUTPUT_TOKENS = 48


@dataclass(frozen=True)
class DemoExample:
    """One prompt of the demo, with its results with and without the cache."""

    title: str
    question: str
    cached: GenerationResult
    uncached: GenerationResult


def run_demo(engine: KVBoost) -> Iterator[DemoExample]:
    """Run the demo's prompts in order, since each relies on what the earlier ones cached."""
    manual = [" ".join(paragraphs(topic)[:4]) for topic in TOPICS]
    shuffled = random.Random(1).sample(manual, len(manual))
    timestamped_header = f"It is 14:02 on Tuesday. {INSTRUCTION}"
    script = [
        ("Cold", INSTRUCTION, manual, 'What happens when a "pass" statement is executed?'),
        (
            "Same document",
            INSTRUCTION,
            manual,
            "What are assert statements a convenient way to do?",
        ),
        (
            "Changed header",
            timestamped_header,
            manual,
            "What are lambda expressions used to create?",
        ),
        ("Shuffled passages", INSTRUCTION, shuffled, 'What is the "while" statement used for?'),
    ]
    engine.generate("Warm up " * 32, 2, GenerationMode.BASELINE)
    for title, header, passages, question in script:
        body = "\n\n".join([*passages, f"Question: {question}"])
        prompt: Prompt = f"{header}\n\n{body}\nAnswer:"
        if engine.tokenizer.chat_template:
            prompt = [{"role": "user", "content": f"{header}\n\n{body}"}]
        uncached = engine.generate(prompt, OUTPUT_TOKENS, GenerationMode.BASELINE, stop="\n")
        yield DemoExample(
            title, question, engine.generate(prompt, OUTPUT_TOKENS, stop="\n"), uncached
        )
