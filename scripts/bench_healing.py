"""Replays a file of prompts back to back with healing on, and times decoding beside a heal.

Run `python -m scripts.bench_healing MODEL [TRACE [COUNT]]` from the project's root.
"""

import sys
from pathlib import Path
from statistics import median

from kvboost import ContextLengthError, GenerationResult, KVBoost
from kvboost.bench.prose import passages
from kvboost.chat.prompts import Prompt
from kvboost.cli.files import read_prompts

OUTPUT_TOKENS, ROUNDS, PASSAGES = 128, 5, 11


def replay(
    engine: KVBoost, prompts: list[Prompt], tokens: int, mode: str
) -> list[GenerationResult]:
    """Answer each prompt that fits the context, from an empty cache."""
    engine.reset_cache()
    results = []
    for prompt in prompts:
        try:
            results.append(engine.generate(prompt, tokens, mode, ignore_eos=True))
        except ContextLengthError:
            continue
    return results


def computed(results: list[GenerationResult]) -> int:
    return sum(result.prompt_tokens - result.cached_tokens for result in results)


def time_decoding(healing: KVBoost, plain: KVBoost) -> None:
    """Decode after a moved prompt that is too long for the reply to finish healing it."""
    document, ratios = "\n\n".join(passages(plain.tokenizer, PASSAGES)), []
    healed = []
    for number in range(ROUNDS):
        rates = []
        for engine in healing, plain:
            engine.reset_cache()
            engine.warm(document)
            prompt = f"Request {number}.\n{document}\n\nIn short, all of this says that"
            rates.append(engine.generate(prompt, OUTPUT_TOKENS, ignore_eos=True).tokens_per_sec)
            healed.append(engine.explain(prompt, mode="prefix_cache").cached_tokens)
            engine.reset_cache()  # which ends the heal
        ratios.append(rates[1] / rates[0])
    print(
        f"Beside a heal, a token takes {median(ratios):.2f} times as long ({min(ratios):.2f} to "
        f"{max(ratios):.2f}). A reply heals {median(healed[::2])} tokens."
    )


def main() -> None:
    model, *trace = sys.argv[1:]
    healing = KVBoost.from_pretrained(model, heal=True, speculation="off")
    if not trace:
        time_decoding(healing, KVBoost.from_pretrained(model, speculation="off"))
        return
    prompts = [prompt for _, prompt in read_prompts(Path(trace[0]))]
    prompts = prompts[: int(trace[1])] if trace[1:] else prompts
    exact = replay(healing, prompts, 1, "prefix_cache")
    moved = replay(healing, prompts, OUTPUT_TOKENS, "chunk_kv_reuse")
    print(
        f"{len(moved)} prompts, {sum(x.prompt_tokens for x in moved):,} tokens. Computed before "
        f"first tokens: {computed(moved):,}, and {computed(exact):,} with prefix_cache. "
        f"Exact replies: {sum(x.exact for x in moved)}."
    )


if __name__ == "__main__":
    main()
