"""The seeded scenarios that `compare_release.py` runs. They use only the public API.

Each scenario yields results and engines, and asserts that it reached the case it is named for.

The `auto` strategy chooses other tokens to repair than version 0.1.0 did. So it is compared only on
the text that it finds, and the other scenarios use `selective`.
"""

import json
import random
import shutil
import sys
from functools import partial
from hashlib import sha256
from pathlib import Path

import kvboost
from kvboost import KVBoost
from scripts.small_models import small_model
from tests.models import byte_tokenizer, text, tiny_model

OUTPUT_OPTIONS = {"ignore_eos": True, "logprobs": 3}
A, B, C = text(1, 150), text(2, 110), text(3, 130)
SHUFFLED = text(4, 15) + C + text(5, 70) + A + B + text(6, 20)
STRATEGIES = "selective", "cacheblend", "none"
COMPARED_STATS = (
    "hot_chunks cache_hits approximate_hits cache_misses exact_tokens moved_tokens "
    "repaired_tokens new_tokens evictions pauses free_slots cached_slots pinned_slots snapshots"
)


def cold(start, _):
    engine = start(max_step_tokens=64)
    yield engine.generate(A + B, 8, "baseline", prompt_logprobs=1, **OUTPUT_OPTIONS)
    yield engine.generate(
        A, 8, do_sample=True, seed=1, top_p=0.9, presence_penalty=0.5, **OUTPUT_OPTIONS
    )
    yield engine.generate(B, 12, json_schema={"type": "array", "minItems": 2}, logprobs=0)
    yield engine


def exact(start, _):
    engine = start()
    engine.warm(A + B)
    for prompt in (A + B, A + C, A[:70] + C, A + B + C):
        yield (result := engine.generate(prompt, 6, "prefix_cache", **OUTPUT_OPTIONS))
        assert result.exact
        assert result.cached_tokens
    yield engine


def moved(start, _):
    for strategy in STRATEGIES:
        engine = start(recompute_strategy=strategy, max_step_tokens=48)
        engine.warm(A + B + C)
        yield engine.explain(SHUFFLED)
        yield (result := engine.generate(SHUFFLED, 6, **OUTPUT_OPTIONS))
        assert result.moved_tokens
        yield engine.generate(SHUFFLED + result.token_ids + text(7, 9), 6, **OUTPUT_OPTIONS)
        yield engine


def auto(start, _):
    engine = start(recompute_strategy="auto")
    engine.warm(A + B + C)
    result = engine.generate(SHUFFLED, 6)
    assert result.moved_tokens
    yield {"new": [(x.start, x.end) for x in result.spans if x.kind == "new"]}


def batched(start, _):
    engine = start(max_step_tokens=96)
    engine.warm(A + B)
    prompts = [A + C, A + C + text(8, 5), SHUFFLED, text(9, 7), text(10, 9) + B + A + text(11, 20)]
    yield from engine.generate_batch(prompts, 8, **OUTPUT_OPTIONS)
    yield engine


def preempted(start, _):
    engine = start(slots=520, chunk_size=32)
    engine.warm(B)
    prompts = [text(12, 50), text(13, 9) + B + text(14, 20), text(15, 50)]
    yield from engine.generate_batch(prompts, 170, do_sample=True, seed=2, **OUTPUT_OPTIONS)
    assert engine.cache_stats()["pauses"]
    yield engine


def speculative(start, _):
    engine = start(speculation="lookup")
    for _ in range(2):  # the second output is drafted from the first
        yield engine.generate(text(16, 20) * 4, 60, **OUTPUT_OPTIONS)
    assert engine.cache_stats()["accepted_tokens"]


def crowded(start, _):
    """Run random batches in a small pool, so that admission, eviction and moves compete.

    The run with quantized KV has short outputs. Which chunks a long one pushes into the lossy tier
    depends on the order of a step's sequences, and that has changed since version 0.1.0.
    """
    for seed, options in enumerate([{}, {"kv_cache_bits": 8}, {"eviction": "lru"}]):
        rng, engine = random.Random(seed), start(slots=450, chunk_size=32, **options)
        engine.warm(text(20, 40), pin=True)
        for _ in range(5):
            seed_lists = [rng.sample(range(20, 27), rng.randint(1, 3)) for _ in range(4)]
            prompts = [[token for n in seeds for token in text(n, 60)] for seeds in seed_lists]
            length = rng.choice([2, 2, 2 if "kv_cache_bits" in options else 90])
            yield from engine.generate_batch(prompts, length, **OUTPUT_OPTIONS)
            yield engine


def disk(start, work):
    """Hit in a copy of a disk cache. The release's process runs first, so it writes the cache."""
    for bits in (16, 8):
        written, copy = work / f"written-{bits}", work / "copy"
        if not written.exists():
            with start(disk_cache_dir=written, kv_cache_bits=bits) as engine:
                engine.warm(A + B + C)
                engine.warm(B, cache_salt="tenant")
        shutil.copytree(written, copy)
        with start(disk_cache_dir=copy, kv_cache_bits=bits) as engine:
            for prompt, salt in ((A + B + text(17, 9), None), (B + A, "tenant"), (SHUFFLED, None)):
                yield (result := engine.generate(prompt, 4, cache_salt=salt, **OUTPUT_OPTIONS))
                assert result.cached_tokens >= len(B)
        shutil.rmtree(copy)


def hybrid(*_):
    """Run a model with recurrent state, which uses the Hugging Face fallback."""
    options = {"strict": False, "max_cache_bytes": "20MB", "chunk_size": 64}
    engine = KVBoost(small_model("jamba"), byte_tokenizer(), **options)
    for batch in ([A], [A + B, A[:140] + C]):
        yield from engine.generate_batch(batch, 5, **OUTPUT_OPTIONS)
    stats = engine.cache_stats()
    assert stats["exact_tokens"]
    # The release took fewer snapshots, and they fill slots.
    yield {
        name: stats[name]
        for name in COMPARED_STATS.split()
        if not name.endswith(("_slots", "snapshots"))
    }


SCENARIOS = cold, exact, moved, auto, batched, preempted, speculative, crowded, disk, hybrid


def record_of(value):
    """Return the fields of a result, or an engine's statistics, that must match the release."""
    if isinstance(value, dict):
        return value
    if isinstance(value, KVBoost):
        return {name: value.cache_stats()[name] for name in COMPARED_STATS.split()}
    record = {"spans": [(str(x.kind), x.start, x.end) for x in value.spans], "exact": value.exact}
    if isinstance(value, kvboost.GenerationResult):
        logprobs = repr([(x.logprob, x.top) for x in value.logprobs + value.prompt_logprobs])
        record |= {
            "first logits": sha256(value.first_token_logits.numpy().tobytes()).hexdigest(),
            "logprobs": sha256(logprobs.encode()).hexdigest(),
            "tokens": value.token_ids,
            "text": value.output_text,
            "finish_reason": value.finish_reason,
        }
    return record


def main(work, name=None):
    if name:
        load = partial(KVBoost.from_pretrained, name)
    else:
        load = partial(KVBoost, tiny_model(), byte_tokenizer())
    token_bytes = load().support.bytes_per_token

    def start(slots=4000, **options):
        # The number of draft tokens depends on timing, and would show in the statistics.
        defaults = {"speculation": "off", "recompute_strategy": "selective"}
        return load(max_cache_bytes=slots * token_bytes, **defaults | options)

    scenarios = {run.__name__: list(map(record_of, run(start, Path(work)))) for run in SCENARIOS}
    json.dump({"package": kvboost.__file__, "scenarios": scenarios}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
