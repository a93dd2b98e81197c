"""Compares the chunk strategies on hit rate and memory, in a pool that is too small."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import Any

from transformers import LlamaConfig, LlamaForCausalLM

from kvboost.api import KVBoost, client_of
from kvboost.bench import prose
from kvboost.options import ChunkStrategy

PASSAGES = 60
TOKEN_BYTES = 2 * 16 * 2  # KV of the dummy model: keys and values, head_dim 16, in 16 bits


@dataclass(frozen=True)
class Outcome:
    """The hit rates and memory use of one chunk strategy on one kind of traffic."""

    traffic: str
    strategy: str
    found: float  # the hit rate at any position, as a fraction of prompt tokens
    exact: float
    chunks: float  # this field and the next two are means over the second half of the run
    pool_used: float
    stored_per_slot: float  # tokens in chunks over slots in use; chunks may share slots


def compare(
    tokenizer: Any, requests: int, cache_tokens: int, report: Callable[[str], None]
) -> list[Outcome]:
    """Run each kind of traffic through the engine under each chunk strategy.

    The model has one layer and random weights, since what is cached does not depend on them.
    """
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    settings: dict[str, Any] = {"num_hidden_layers": 1, "max_position_embeddings": 8192, **sizes}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **settings))
    passages, outcomes = prose.passages(tokenizer, PASSAGES), []
    for name, traffic in (("retrieval", _retrieval), ("documents", _documents)):
        for strategy in ChunkStrategy:
            report(f"{name}: {strategy}")
            engine = KVBoost(
                model,
                tokenizer,
                dtype="bfloat16",
                chunk_strategy=strategy,
                max_cache_bytes=cache_tokens * TOKEN_BYTES,
            )
            states = []
            for _, prompt in zip(range(requests), traffic(passages, Random(0)), strict=False):
                engine.generate(prompt, 1)
                stored = sum(len(chunk.tokens) for chunk in client_of(engine).core.cache.index)
                states.append(engine.cache_stats() | {"stored": stored})
            last, second_half = states[-1], states[requests // 2 :]
            total = sum(last[f"{kind}_tokens"] for kind in ("exact", "moved", "repaired", "new"))
            outcomes.append(
                Outcome(
                    traffic=name,
                    strategy=strategy,
                    found=1 - last["new_tokens"] / total,
                    exact=last["exact_tokens"] / total,
                    chunks=fmean(state["hot_chunks"] for state in second_half),
                    pool_used=fmean(
                        state["cached_slots"] / state["total_slots"] for state in second_half
                    ),
                    stored_per_slot=fmean(
                        state["stored"] / state["cached_slots"] for state in second_half
                    ),
                )
            )
    return outcomes


def _retrieval(passages: list[str], rng: Random) -> Iterator[str]:
    """Yield prompts of up to four passages, whose popularity follows Zipf's law."""
    while True:
        chosen = dict.fromkeys(rng.choices(passages, _zipf_weights(len(passages)), k=4))
        yield "\n\n".join(["Answer from these passages.", *chosen, rng.choice(prose.sentences())])


def _documents(passages: list[str], rng: Random) -> Iterator[str]:
    """Yield new questions on documents whose popularity follows Zipf's law."""
    documents = ["\n\n".join(passages[start : start + 4]) for start in range(0, len(passages), 4)]
    while True:
        (document,) = rng.choices(documents, _zipf_weights(len(documents)))
        yield f"{document}\n\n{rng.choice(prose.sentences())}"


def _zipf_weights(count: int) -> list[float]:
    return [1 / rank for rank in range(1, count + 1)]
