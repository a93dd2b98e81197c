"""Measures the cache's overhead: on a miss, in matching, over a conversation, and in memory."""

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

PROMPT, STORED, PASSAGE, VOCABULARY = 8000, 2000, 200, 50_000  # in tokens, for `matching`


@dataclass(frozen=True)
class Miss:
    """The overhead of a cache miss over `baseline` mode, with times in milliseconds.

    The forward passes are the same in both modes, and their noise would hide the overhead. So only
    the time outside them is compared.
    """

    prompt_tokens: int
    passes: float
    rest_in_baseline: float
    rest_on_miss: float
    overhead: float  # as a share of the baseline


@dataclass(frozen=True)
class Matching:
    """The milliseconds taken to find all that a prompt can reuse, for three kinds of prompt."""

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
    """The peak memory of a process and its two main parts, in megabytes."""

    peak: float
    weights: float  # in 16 bits
    cache: float


def miss(engine: KVBoost, prompt: str, rounds: int) -> Miss:
    """Time an uncached prompt in `baseline` mode and with the cache on, `rounds` times each."""
    passes: list[float] = []
    other_ms: dict[GenerationMode, list[float]] = {}
    for mode in [GenerationMode.BASELINE, GenerationMode.CHUNK_KV_REUSE] * rounds:
        engine.reset_cache()
        engine.warm(list(range(64)))  # an empty index would not be searched
        with stages_timed() as stages:
            tokens = engine.generate(prompt, 1, mode).prompt_tokens
        passes.append(stages.pop("compute"))
        other_ms.setdefault(mode, []).append(sum(stages.values()))
    forward_ms, (baseline, missed) = median(passes), map(median, other_ms.values())
    return Miss(tokens, forward_ms, baseline, missed, (missed - baseline) / (forward_ms + baseline))


def matching(cached_tokens: int) -> Matching:
    """Time lookups in an index of about `cached_tokens` random tokens, without a model.

    Each lookup uses a new prompt, so the CPU caches are cold.
    """
    rng, index = np.random.default_rng(0), Index(Chunker(Options().chunk_size))

    def random_tokens(*shape: int) -> Any:
        return rng.integers(VOCABULARY, size=shape, dtype=np.int32)

    long = random_tokens(9, PROMPT)
    short = random_tokens(max(1, (cached_tokens - long.size) // STORED), STORED)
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

    retrieved = rng.choice(short.reshape(-1, PASSAGE), (9, PROMPT // PASSAGE)).reshape(9, -1)
    return Matching(
        long.size + short.size, timed(random_tokens(9, PROMPT)), timed(long), timed(retrieved)
    )


def conversation(engine: KVBoost, turns: int, output_tokens: int) -> list[Turn]:
    """Run a conversation in which the model's responses go back through the chat template."""
    engine.reset_cache()
    messages, results = [{"role": "system", "content": HEADER}], []
    for sentence in prose.sentences()[:turns]:
        messages.append({"role": "user", "content": f"Explain this at length: {sentence}"})
        result = engine.generate(messages, output_tokens)
        messages.append({"role": "assistant", "content": result.output_text})
        results.append(Turn(result.prompt_tokens, result.kv_reuse_ratio, result.ttft_ms))
    return results


def memory(engine: KVBoost, name: str, options: dict[str, Any], prompt: str) -> Memory:
    """Measure a new process that loads the model and fills a cache that just fits `prompt`."""
    budget = (len(engine.tokenizer.encode(prompt)) + 8) * engine.cache_stats()["bytes_per_token"]
    options = Options.with_environment(options) | {"max_cache_bytes": budget}
    peak = in_new_process(_peak, name, options, prompt)
    weights = 2 * load_model(name, engine.options).num_parameters()
    return Memory(peak / 1e6, weights / 1e6, budget / 1e6)


def _peak(name: str, options: dict[str, Any], prompt: str) -> int:
    KVBoost.from_pretrained(name, **options).generate(prompt, 8)
    return peak_memory()
