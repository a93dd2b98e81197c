"""Sequences that are longer than the pool has whole slots for, against the stock model."""

import re
from functools import cache

import pytest
import torch

from kvboost import BudgetError
from scripts.small_models import small_model
from tests.models import assert_as_stock, text, tiny_model
from tests.tools import needs_transformers

EXACTLY = {"mode": "prefix_cache", "ignore_eos": True}
FAMILIES = "mistral", "qwen2", "gemma3_text", "gemma4", "gpt_oss", "llama4_text"
SLOTS, LONG = 400, text(0, 440)


@cache
def model_of(family):
    needs_transformers("5.27", "these models on the kernels")
    return tiny_model(family) if family in ("mistral", "qwen2") else small_model(family)


@pytest.fixture
def small(serve):
    def make(family, **options):
        model = model_of(family)
        token_bytes = serve(model, dtype=options.get("dtype", "float32")).support.bytes_per_token
        return serve(model, max_cache_bytes=SLOTS * token_bytes, **options)

    return make


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_conversation_matches_the_stock_model_and_hits_on_its_next_turn(small, family):
    engine, model = small(family, max_step_tokens=100), model_of(family)
    assert_as_stock(model, LONG, first := engine.generate(LONG, 20, **EXACTLY))
    prompt = LONG + first.token_ids + text(1, 10)
    assert_as_stock(model, prompt, second := engine.generate(prompt, 5, **EXACTLY))
    assert second.cached_tokens == 459
    prompt = LONG[:100] + text(2, 10)
    assert_as_stock(model, prompt, forked := engine.generate(prompt, 5))
    assert (forked.cached_tokens, forked.exact) == (0, True)


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "gemma4"])
def test_trimming_changes_no_bit_on_the_native_kernels(serve, small, family):
    prompts = [LONG, text(1, 200), text(2, 200)]
    expected = serve(model_of(family), dtype=None).generate_batch(prompts, 30, **EXACTLY)
    found = small(family, dtype=None).generate_batch(prompts, 30, **EXACTLY)
    for ours, whole in zip(found, expected, strict=True):
        assert torch.equal(ours.first_token_logits, whole.first_token_logits)
        assert ours.token_ids == whole.token_ids


@pytest.mark.parametrize("strategy", ["auto", "cacheblend"])
def test_text_moves_as_in_a_fresh_pool_after_its_kv_was_compacted(serve, small, strategy):
    results, passage = [], text(1, 100)
    for engine in (
        small("gemma4", recompute_strategy=strategy),
        serve(model_of("gemma4"), recompute_strategy=strategy),
    ):
        engine.generate(LONG, 1)
        engine.warm(passage)
        engine._client.core.cache.shrink(0)
        results.append(engine.generate(text(2, 9) + passage + text(3, 20), 1))
    assert results[0].moved_tokens == results[1].moved_tokens == 85
    torch.testing.assert_close(results[0].first_token_logits, results[1].first_token_logits)


@pytest.mark.parametrize("family", ["qwen2", "gemma4"])
def test_tokens_reach_the_disk_before_they_are_trimmed_and_come_back_from_it(
    small, family, tmp_path
):
    engine = small(family, disk_cache_dir=tmp_path)
    engine.generate(LONG, 1)
    engine.flush()
    for number, each in enumerate([engine, small(family, disk_cache_dir=tmp_path)], 1):
        prompt = LONG[:150] + text(number, 10)
        assert_as_stock(model_of(family), prompt, result := each.generate(prompt, 3, **EXACTLY))
        assert result.cached_tokens == 150


def test_a_refusal_gives_the_budget_that_is_enough(serve, small):
    with pytest.raises(BudgetError, match="the cache holds") as refusal:
        small("gpt_oss").generate(prompt := text(0, 900), 1)
    budget = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    engine = serve(model_of("gpt_oss"), max_cache_bytes=budget)
    assert engine.cache_stats()["total_slots"] < 500
    assert_as_stock(model_of("gpt_oss"), prompt, engine.generate(prompt, 1))


def test_text_must_fit_whole_to_be_pinned(small):
    with pytest.raises(BudgetError, match=f"the cache holds {SLOTS};"):
        small("gemma4").warm(LONG, pin=True)
