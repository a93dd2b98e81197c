"""Runs a prompt with and without the cache, and prints the outputs and timings."""

from kvboost import KVBoost
from kvboost.cli.terminal import printable


def ask(engine: KVBoost, messages: list[dict[str, str]], label: str, tokens: int = 40) -> str:
    """Print a comparison with a full prefill, and return the output generated with the cache."""
    result = engine.generate(messages, tokens)
    full = engine.generate(messages, tokens, mode="baseline")  # neither reads nor writes the cache

    print(f"\nQ: {label}\nA: {printable(result.output_text.strip())}")
    if full.output_text != result.output_text:
        print(f"   With a full prefill: {printable(full.output_text.strip())}")
    print(
        f"   TTFT {result.ttft_ms:,.0f} ms, against {full.ttft_ms:,.0f} ms without; "
        f"{result.cached_tokens} of {result.prompt_tokens} tokens reused, "
        f"{'exactly' if result.exact else 'approximately'}"
    )
    return result.output_text
