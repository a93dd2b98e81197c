"""What the cache itself costs: on a miss, in matching, over a conversation, and in memory."""

import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from kvboost.api import KVBoost
from kvboost.bench import prose
from kvboost.bench.processes import in_new_process, peak_memory
from kvboost.bench.speed.breakdown import stages_timed
from kvboost.bench.speed.workloads import HEADER
from kvboost.cache.index import Chunker, ComputedKV, Index
from kvboost.model import load_model
from kvboost.options import GenerationMode, Options

PROMPT, STORED, PASSAGE, VOCABULARY = 8000, 2000, 200, 50_000  # of the matching, in tokens


@dataclass(frozen=True)
class Miss:
    """Milliseconds. The passes are the same in both modes, and their noise would hide the rest."""

    prompt_tokens: int
    passes: float
    rest_in_baseline: float
    rest_on_miss: float
    overhead: float  # as a share of the baseline


@dataclass(frozen=True)
class Matching:
    """Milliseconds to find all that a prompt can reuse."""

    cached_tokens: int
    miss: float
    prefix: float
    passages: float


@dataclass(frozen=True)
class Turn:
    prompt_tokens: int
    reused: float
    ttft_ms: float


@dataclass(frozen=True)
class Memory:
    """Megabytes."""

    peak: float
    weights: float  # in 16 bits
    cache: float


def miss(engine: KVBoost, prompt: str, rounds: int) -> Miss:
    passes: list[float] = []
    rests: dict[GenerationMode, list[float]] = {}
    for mode in [GenerationMode.BASELINE, GenerationMode.CHUNK_KV_REUSE] * rounds:
        engine.reset_cache()
        engine.warm(list(range(64)))  # an empty index would not be searched
        with stages_timed() as stages:
            tokens = engine.generate(prompt, 1, mode).prompt_tokens
        passes.append(stages.pop("compute"))
        rests.setdefault(mode, []).append(sum(stages.values()))
    same, (baseline, missed) = median(passes), map(median, rests.values())
    return Miss(tokens, same, baseline, missed, (missed - baseline) / (same + baseline))


def matching(cached_tokens: int) -> Matching:
    """On the index alone, with random tokens. Each try is a new prompt, so memory is cold."""
    chance, index = np.random.default_rng(0), Index(Chunker(Options().chunk_size))

    def drawn(*shape: int) -> Any:
        return chance.integers(VOCABULARY, size=shape, dtype=np.int32)

    long, short = drawn(9, PROMPT), drawn(max(1, (cached_tokens - 9 * PROMPT) // STORED), STORED)
    for text in (*long, *short):
        index.insert(ComputedKV(b"", text, text, len(text), np.zeros(len(text), np.bool_), None, 0))

    def timed(prompts: Any) -> float:
        times = []
        for prompt in prompts:
            start = time.perf_counter()
            prefix = index.extend_prefix(b"", prompt, index.exact_prefix(b"", prompt))
            index.moved_matches(b"", prompt, len(prefix))
            times.append(1000 * (time.perf_counter() - start))
        return median(times)

    retrieved = chance.choice(short.reshape(-1, PASSAGE), (9, PROMPT // PASSAGE)).reshape(9, -1)
    return Matching(long.size + short.size, timed(drawn(9, PROMPT)), timed(long), timed(retrieved))


def conversation(engine: KVBoost, turns: int, reply_tokens: int) -> list[Turn]:
    """A real one: each reply is the model's own, and goes back through the chat template."""
    engine.reset_cache()
    messages, found = [{"role": "system", "content": HEADER}], []
    for sentence in prose.sentences()[:turns]:
        messages.append({"role": "user", "content": f"Explain this at length: {sentence}"})
        result = engine.generate(messages, reply_tokens)
        messages.append({"role": "assistant", "content": result.output_text})
        found.append(Turn(result.prompt_tokens, result.kv_reuse_ratio, result.ttft_ms))
    return found


def memory(engine: KVBoost, name: str, options: dict[str, Any], prompt: str) -> Memory:
    """Of a new process that loads the model and fills a cache just large enough for the prompt."""
    budget = (len(engine.tokenizer.encode(prompt)) + 8) * engine.cache_stats()["bytes_per_token"]
    peak = in_new_process(_peak, name, options | {"max_cache_bytes": budget}, prompt)
    weights = 2 * load_model(name, engine.options).num_parameters()
    return Memory(peak / 1e6, weights / 1e6, budget / 1e6)


def _peak(name: str, options: dict[str, Any], prompt: str) -> int:
    KVBoost.from_pretrained(name, **options).generate(prompt, 8)
    return peak_memory()
