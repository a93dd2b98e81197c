"""Decoding with speculation and without, in turns, on one engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.api import KVBoost, client_of
from kvboost.bench.guessable import request_for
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
    speculator, found = client_of(engine).core.scheduler.speculator, []

    def answer(prompt: list[int], *, guessing: bool) -> GenerationResult:
        """From an empty cache, in which an earlier round's reply cannot be looked up."""
        engine.reset_cache()
        speculator.enabled = guessing
        return engine.generate(prompt, sizes[1], ignore_eos=True)

    for task in tasks:
        prompt, pairs = request_for(task, engine.tokenizer, sizes[0]), []
        for number in range(rounds):
            report(f"{task}, round {number + 1} of {rounds}")
            pairs.append((answer(prompt, guessing=False), answer(prompt, guessing=True)))
        stats = engine.cache_stats()
        found.append(
            Gain(
                task=task,
                tokens_per_sec_off=median(off.tokens_per_sec for off, _ in pairs),
                tokens_per_sec_on=median(on.tokens_per_sec for _, on in pairs),
                speedup=median(on.tokens_per_sec / off.tokens_per_sec for off, on in pairs),
                guessed=stats["guessed_tokens"],
                accepted=stats["accepted_tokens"],
                same_tokens=all(off.token_ids == on.token_ids for off, on in pairs),
                reply=pairs[0][1].output_text,
            )
        )
    return found
