"""Measures decode speed with and without speculative decoding, alternating on one engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from kvboost.api import KVBoost, client_of
from kvboost.bench.decode_tasks import task_prompt
from kvboost.results import GenerationResult


@dataclass(frozen=True)
class Gain:
    """The decode speed of one task with speculative decoding off and on."""

    task: str
    tokens_per_sec_off: float
    tokens_per_sec_on: float
    speedup: float  # the median of the rounds' speed-ups
    guessed: int  # draft tokens proposed in the last round
    accepted: int  # draft tokens accepted in the last round
    same_tokens: bool
    reply: str  # the output text of the first round


def gains(
    engine: KVBoost,
    tasks: Sequence[str],
    sizes: tuple[int, int],  # prompt tokens and output tokens
    rounds: int,
    report: Callable[[str], object],
) -> list[Gain]:
    """Run each task `rounds` times, each time with speculative decoding off and then on."""
    speculator, results = client_of(engine).core.scheduler.speculator, []

    def generate(prompt: list[int], *, speculate: bool) -> GenerationResult:
        """Generate from an empty cache, so that no earlier round's output can be drafted."""
        engine.reset_cache()
        speculator.enabled = speculate
        return engine.generate(prompt, sizes[1], ignore_eos=True)

    for task in tasks:
        prompt, pairs = task_prompt(task, engine.tokenizer, sizes[0]), []
        for number in range(rounds):
            report(f"{task}, round {number + 1} of {rounds}")
            pairs.append((generate(prompt, speculate=False), generate(prompt, speculate=True)))
        stats = engine.cache_stats()
        results.append(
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
    return results
