"""Seeded histories of prompts that share, diverge, repeat, move and get evicted."""

import random

import pytest
import torch

from kvboost.bench.prose import passages
from tests.bounds import assert_error_within_bound
from tests.models import (
    FAMILIES,
    assert_as_stock,
    assert_no_leak,
    real_model,
    real_tokenizer,
    stock_logits,
    text,
    tiny_model,
)

CASES = [(family, seed) for family in FAMILIES for seed in range(4)] + [("real", 0)]


def exact_results(serve, family, seed, dtype):
    """Plays a history. Returns the engine, and the prompts and results that claim exactness."""
    chance, real = random.Random(seed), family == "real"
    if real:
        model, tokenizer = real_model(), real_tokenizer()
        pieces = [tokenizer.encode(each)[:70] for each in passages(tokenizer, 6)]
        serving = {"model": model, "tokenizer": tokenizer}
    else:
        pieces = [text(n, chance.randrange(30, 90)) for n in range(6)]
        serving = {"model": tiny_model(family)}
    token_bytes = serve(**serving, dtype=dtype).cache_stats()["bytes_per_token"]
    engine = serve(
        **serving,
        dtype=dtype,
        chunk_size=(16, 5, 128, 32)[seed],
        chunk_strategy=("fixed", "semantic", "adaptive", "document")[(seed + len(family)) % 4],
        recompute_strategy=("auto", "cacheblend", "auto", "selective")[seed],
        max_step_tokens=(64, 512, 7, 33)[seed],
        max_chunks=(None, None, None, 12)[seed],
        max_cache_bytes=560 * token_bytes,
    )
    said, results, approximate = [pieces[0]], [], 0

    def next_prompt():
        earlier = chance.choice(said[-5:])
        return chance.choice(
            [
                earlier,
                earlier[: chance.randint(1, len(earlier))],
                earlier[: chance.randint(0, len(earlier))] + chance.choice(pieces),
                earlier + chance.choice(pieces)[: chance.randint(1, 20)],
                [token for piece in chance.sample(pieces, 3) for token in piece],
            ]
        )[:240]

    for _ in range(22 if real else 40):
        prompts = [next_prompt() for _ in range(chance.choice([1, 1, 3]))]
        if chance.random() < 0.15:
            engine.warm(prompts[0], chance.choice([0, 9]))
        mode = chance.choice(["prefix_cache", "chunk_kv_reuse"])
        batch = engine.generate_batch(prompts, chance.randint(1, 5), mode)
        for prompt, result in zip(prompts, batch, strict=True):
            said += [prompt, prompt + result.token_ids]
            assert result.exact or mode == "chunk_kv_reuse"
            approximate += not result.exact
            results += [(prompt, result)] * result.exact
        assert_no_leak(engine)
    stats = engine.cache_stats()
    assert min(stats["evictions"], stats["cache_hits"], approximate) > 0
    return engine, results


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_exact_reuse_equals_the_stock_model_in_float32(serve, family, seed):
    model = real_model() if family == "real" else tiny_model(family)
    for prompt, result in exact_results(serve, family, seed, "float32")[1]:
        assert_as_stock(model, prompt, result)


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_the_native_path_is_closer_to_float32_than_stock_bfloat16(serve, family, seed):
    build = real_model if family == "real" else lambda dtype: tiny_model(family, dtype)
    wide, narrow = build(torch.float32), build(torch.bfloat16)
    engine, results = exact_results(serve, family, seed, None)
    assert engine.kernels != "pytorch"
    ours, stock = [], []
    for prompt, result in results:
        expected = stock_logits(wide, prompt)[0]
        ours.append((result.first_token_logits - expected).abs())
        stock.append((stock_logits(narrow, prompt)[0] - expected).abs())
        alone = engine.generate(prompt, result.generated_tokens, "baseline")
        assert torch.equal(alone.first_token_logits, result.first_token_logits)
        assert alone.token_ids == result.token_ids
    assert torch.cat(ours).mean() <= torch.cat(stock).mean()
    assert_error_within_bound(torch.cat(ours).max(), torch.cat(stock).max())
