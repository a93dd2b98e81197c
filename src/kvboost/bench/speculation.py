"""Decoding with speculation and without, in turns, on one engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.bench.guessable import request_for
from kvboost.engine import KVBoost
from kvboost.results import GenerationResult


@dataclass(frozen=True)
class Gain:
    task: str
    tokens_per_sec_off: float
    tokens_per_sec_on: float
    speedup: float  # the median of each round's own
    guessed: int  # tokens of the last round, as is the next
    accepted: int
    same_tokens: bool
    reply: str


def gains(
    engine: KVBoost,
    tasks: Sequence[str],
    sizes: tuple[int, int],  # of the prompt and of the reply
    rounds: int,
    report: Callable[[str], object],
) -> list[Gain]:
    speculator, found = engine._driver.loop.speculator, []

    def answer(prompt: list[int], *, guessing: bool) -> GenerationResult:
        """From an empty cache, in which an earlier round's reply cannot be looked up."""
        engine.reset_cache()
        speculator.is_on = guessing
        return engine.generate(prompt, sizes[1], ignore_eos=True)

    for task in tasks:
        prompt, pairs = request_for(task, engine.tokenizer, sizes[0]), []
        for number in range(rounds):
            report(f"{task}, round {number + 1} of {rounds}")
            pairs.append((answer(prompt, guessing=False), answer(prompt, guessing=True)))
        rates = [median(pair[side].tokens_per_sec for pair in pairs) for side in (0, 1)]
        speedup = median(on.tokens_per_sec / off.tokens_per_sec for off, on in pairs)
        counts = [engine.cache_stats()[f"{name}_tokens"] for name in ("guessed", "accepted")]
        same = all(off.token_ids == on.token_ids for off, on in pairs)
        found.append(
            Gain(
                task,
                rates[0],
                rates[1],
                speedup,
                counts[0],
                counts[1],
                same,
                pairs[0][1].output_text,
            )
        )
    return found
