"""Compares the chunk strategies on hit rate and memory, under a tight budget."""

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
TOKEN_BYTES = 2 * 16 * 2  # of the stand-in model: keys and values, 16 wide, in 16 bits


@dataclass(frozen=True)
class Outcome:
    traffic: str
    strategy: str
    found: float  # share of prompt tokens
    exact: float
    chunks: float  # means over the second half of the run, from here on
    pool_used: float
    stored_per_slot: float  # tokens in chunks over slots in use; chunks may share slots


def compare(
    tokenizer: Any, requests: int, cache_tokens: int, report: Callable[[str], None]
) -> list[Outcome]:
    """Through the real engine, on a one-layer model: what is cached does not depend on weights."""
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
            last, settled = states[-1], states[requests // 2 :]
            total = sum(last[f"{kind}_tokens"] for kind in ("exact", "moved", "repaired", "new"))
            outcomes.append(
                Outcome(
                    traffic=name,
                    strategy=strategy,
                    found=1 - last["new_tokens"] / total,
                    exact=last["exact_tokens"] / total,
                    chunks=fmean(each["hot_chunks"] for each in settled),
                    pool_used=fmean(each["cached_slots"] / each["total_slots"] for each in settled),
                    stored_per_slot=fmean(
                        each["stored"] / each["cached_slots"] for each in settled
                    ),
                )
            )
    return outcomes


def _retrieval(passages: list[str], chance: Random) -> Iterator[str]:
    """Four passages a prompt, of Zipf popularity."""
    while True:
        chosen = dict.fromkeys(chance.choices(passages, _zipf(len(passages)), k=4))
        yield "\n\n".join(
            ["Answer from these passages.", *chosen, chance.choice(prose.sentences())]
        )


def _documents(passages: list[str], chance: Random) -> Iterator[str]:
    """A new question on one of several documents, of Zipf popularity."""
    documents = ["\n\n".join(passages[start : start + 4]) for start in range(0, len(passages), 4)]
    while True:
        (document,) = chance.choices(documents, _zipf(len(documents)))
        yield f"{document}\n\n{chance.choice(prose.sentences())}"


def _zipf(count: int) -> list[float]:
    return [1 / rank for rank in range(1, count + 1)]
