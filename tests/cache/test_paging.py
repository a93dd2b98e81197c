import re

import psutil
import pytest
import torch

from kvboost import OptionError
from kvboost.cache.paging import Paging
from scripts.small_models import small_model
from tests.families import check_family
from tests.models import text, tiny_model


def least_budget(serve, *model, **options):
    with pytest.raises(OptionError, match="must be at least") as refusal:
        serve(*model, kv_budget=1, **options)
    return int(re.search(r"least (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("strategy", ["auto", "cacheblend"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_spilling_changes_no_bit(serve, monkeypatch, family, strategy):
    seen, parts = [], Paging.parts
    monkeypatch.setattr(Paging, "parts", lambda *x: seen.append(list(parts(*x))) or seen[-1])
    model, results = tiny_model(family), []
    options = {"dtype": None, "recompute_strategy": strategy, "max_cache_bytes": 1600 * 384}
    budget = 3 * least_budget(serve, model, **options) // 2
    for kv_budget in (None, budget):
        engine = serve(model, kv_budget=kv_budget, speculation="off", **options)
        results.append([])
        for turn in range(4):
            prompts = [text(turn, 9) + text(turn // 2, 600) + text(n, 20) for n in range(2)]
            results[-1] += engine.generate_batch([*prompts, text(turn, 40)], 4, logprobs=0)
    for whole, paged in zip(*results, strict=True):
        assert torch.equal(whole.first_token_logits, paged.first_token_logits)
        assert (whole.logprobs, whole.spans) == (paged.logprobs, paged.spans)
    assert any(item.moved_tokens for item in results[1])
    assert engine.cache_stats()["evictions"]
    assert max(map(len, seen)) > 3  # the resident part, and pages
    assert engine._client.core.pool.pager.resident.nbytes < budget


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_reference_kernels_merge_parts_to_match_transformers(serve, family):
    model = small_model(family)
    check_family(model, serve(model, kv_budget=least_budget(serve, model), max_cache_bytes="9MB"))


def test_a_slot_that_was_resident_does_not_keep_its_old_copy(serve):
    logits = []
    for paged in ({}, {"kv_budget": "1MB"}):
        engine = serve(dtype=None, max_cache_bytes=500 * 384, recompute_strategy="none", **paged)
        engine.warm(text(1, 250)), engine.warm(text(0, 200))
        logits.append((result := engine.generate([1, *text(0, 220)], 1)).first_token_logits)
    assert result.moved_tokens
    assert torch.equal(*logits)


def test_a_batchs_pages_stay_in_the_budget(serve, monkeypatch):
    sizes, parts, budget = [], Paging.parts, least_budget(serve, dtype=None)
    monkeypatch.setattr(
        Paging, "parts", lambda *x: (sizes.append(y.layer.nbytes) or y for y in parts(*x))
    )
    engine = serve(dtype=None, kv_budget=budget, max_cache_bytes="2MB")
    engine.generate_batch([text(n, 140) for n in range(9)], 3)
    assert engine._client.core.pool.pager.resident.nbytes + 2 * max(sizes) <= budget


def test_what_has_spilled_is_not_resident(serve, tmp_path):
    model = tiny_model(hidden_size=256, num_key_value_heads=4, num_hidden_layers=6)
    options = {"weight_budget": "3.2MB", "kv_budget": "2MB", "max_cache_bytes": "9MB"}
    engine = serve(model, dtype=None, spill_dir=tmp_path, **options)
    engine.generate(text(0, 1000), 2)  # 6 MB of KV, and over 4 MB of layers
    spilled = [x for x in psutil.Process().memory_maps() if x.path.startswith(str(tmp_path))]
    assert 0 < sum(item.rss for item in spilled) < 2.5e6


def test_a_full_disk_is_refused_at_load(serve, tmp_path):
    with pytest.raises(OptionError, match="cannot spill to"):
        serve(kv_budget="1MB", max_cache_bytes="1500GB", spill_dir=tmp_path)
