import re

import pytest
import torch

from kvboost import OptionError
from kvboost.kv import Paging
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
    budget = 2 * least_budget(serve, model, **options)
    for kv_budget in (None, budget):
        engine = serve(model, kv_budget=kv_budget, speculation="off", **options)
        results.append([])
        for turn in range(4):
            prompts = [text(turn, 9) + text(turn // 2, 600) + text(n, 20) for n in range(2)]
            results[-1] += engine.generate_batch([*prompts, text(turn, 40)], 4, logprobs=0)
    for whole, paged in zip(*results, strict=True):
        assert torch.equal(whole.first_token_logits, paged.first_token_logits)
        assert (whole.logprobs, whole.spans) == (paged.logprobs, paged.spans)
    assert any(each.moved_tokens for each in results[1])
    assert engine.cache_stats()["evictions"]
    assert max(map(len, seen)) > 3  # the hot part, and pages
    assert engine._driver.loop.cache.pool.pager.hot.nbytes < budget


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_the_twins_merge_parts_as_the_stock_model_attends(serve, family):
    model = small_model(family)
    check_family(model, serve(model, kv_budget=least_budget(serve, model), max_cache_bytes="9MB"))


def test_a_full_disk_is_refused_at_load(serve, tmp_path):
    with pytest.raises(OptionError, match="cannot spill to"):
        serve(kv_budget="1MB", max_cache_bytes="1500GB", spill_dir=tmp_path)
