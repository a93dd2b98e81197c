"""What moved text costs: answers on shuffled passages, against a full read of the same prompt."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from kvboost.bench.measures import divergence
from kvboost.bench.questions import Passage
from kvboost.engine import KVBoost
from kvboost.options import GenerationMode
from kvboost.results import GenerationResult

PER_PROMPT = 6
INSTRUCTION = "Answer the question from the passages, in as few words as possible."
REPLY_TOKENS = 16


@dataclass(frozen=True)
class Score:
    """Means over the questions."""

    strategy: str
    questions: int
    divergence: float  # of the first token
    same_answer: float
    found: float  # share of the prompt
    reused: float


def measure(
    engines: Mapping[str, KVBoost],
    passages: Sequence[Passage],
    count: int,
    report: Callable[[str], None],
) -> list[Score]:
    """The passages are cached in one set of prompts, and asked about in other company and order."""
    chance = random.Random(0)
    asked = [(passage, question) for passage in passages for question, _ in passage.questions]
    prompts, used = [], set()
    for passage, question in chance.sample(asked, min(count, len(asked))):
        others = [each.text for each in passages if each is not passage]
        texts = [passage.text, *chance.sample(others, min(PER_PROMPT - 1, len(others)))]
        chance.shuffle(texts)
        prompts.append(_prompt(texts, question))
        used.update(texts)
    stored = chance.sample(sorted(used), len(used))
    for name, engine in engines.items():
        for start in range(0, len(stored), PER_PROMPT):
            report(f"{name}: caching passage {start + 1} of {len(stored)}")
            engine.warm(_prompt(stored[start : start + PER_PROMPT], "What is this about?"))

    pairs: dict[str, list[tuple[GenerationResult, GenerationResult]]] = {n: [] for n in engines}
    for number, prompt in enumerate(prompts, 1):
        report(f"question {number} of {len(prompts)}")
        full = next(iter(engines.values())).generate(prompt, REPLY_TOKENS, GenerationMode.BASELINE)
        for name, engine in engines.items():
            pairs[name].append((full, engine.generate(prompt, REPLY_TOKENS)))
    return [
        Score(
            strategy=name,
            questions=len(own),
            divergence=mean(divergence(a.first_token_logits, b.first_token_logits) for a, b in own),
            same_answer=mean(a.output_text == b.output_text for a, b in own),
            found=mean((b.cached_tokens + b.repaired_tokens) / b.prompt_tokens for _, b in own),
            reused=mean(b.kv_reuse_ratio for _, b in own),
        )
        for name, own in pairs.items()
    ]


def _prompt(texts: Sequence[str], question: str) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": "\n\n".join([*texts, f"Question: {question}"])},
    ]
