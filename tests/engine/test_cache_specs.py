"""Each kind of layer in every feature of the step loop, against the stock model."""

from functools import cache

import pytest
import torch

from kvboost import GenerationMode, KVBoost, ModelError, OptionError
from scripts.small_models import small_model
from tests.adapters import save_adapter
from tests.families import least_budget
from tests.models import EOS, assert_as_stock, assert_no_leak, text
from tests.tools import needs_transformers

HYBRIDS = "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "bamba"
FAMILIES = *HYBRIDS, "gemma4", "deepseek_v3", "gpt_oss"
CHAT = [*text(0, 90), EOS, *text(1, 200), EOS, *text(2, 30)]
EXACTLY = {"mode": "prefix_cache", "ignore_eos": True}

model_of = cache(small_model)


@pytest.fixture(autouse=True)
def _needs_these_models():
    needs_transformers("5.27", "these models on the kernels")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fork_in_mid_message_matches_the_stock_model_and_then_hits_exactly(serve, family):
    engine = serve(model := model_of(family))
    assert engine.support.shared_passes
    engine.warm(CHAT)
    for number, reused in enumerate([128 if family in HYBRIDS else 170, 170, 170]):
        result = engine.generate(prompt := [*CHAT[:170], number, *text(number, 9)], 3, **EXACTLY)
        assert_as_stock(model, prompt, result)
        assert result.cached_tokens == reused


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_shares_its_passes_and_survives_preemption(serve, family, steps):
    model, prompts = model_of(family), [text(number, 20) for number in range(3)]
    spec = serve(model)._client.runner.cache_spec
    budget = 280 * spec.bytes_per_token
    while (budget - spec.states_in(budget) * spec.bytes_per_state) // spec.bytes_per_token < 280:
        budget += spec.bytes_per_token
    engine = serve(model, max_cache_bytes=budget)
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 100, **EXACTLY), strict=True):
        assert_as_stock(model, prompt, result)
    assert [1, 1, 1] in steps
    assert engine.cache_stats()["pauses"]


@pytest.mark.parametrize("family", FAMILIES)
def test_draft_tokens_that_are_accepted_or_rejected_change_nothing(serve, family, monkeypatch):
    model, prompt = model_of(family), text(0, 110)
    reply = serve(model, speculation="off").generate(prompt, 40, **EXACTLY).token_ids
    guess = torch.tensor(prompt + reply).int()
    guess[[115, 116, 124, 137]] += 1

    def propose(tokens, limit):
        return guess[len(tokens) : len(tokens) + limit].numpy(), 100

    monkeypatch.setattr("kvboost.engine.speculation.speculator.propose_ngram", propose)
    engine = serve(model)
    assert_as_stock(model, prompt, engine.generate(prompt, 40, **EXACTLY))
    stats = engine.cache_stats()
    assert 20 < stats["accepted_tokens"] < stats["guessed_tokens"]
    # The snapshot at 128 tokens was taken after a draft token.
    result = engine.generate(forked := prompt + reply[:18] + text(1, 5), 2, **EXACTLY)
    assert_as_stock(model, forked, result)
    assert result.cached_tokens == 128


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_restart_resumes_from_disk(serve, family, bits, tmp_path):
    model, options = model_of(family), {"disk_cache_dir": tmp_path, "kv_cache_bits": bits}
    with serve(model, **options) as engine:
        engine.generate(CHAT, 1)
    prompt = CHAT[:300] + text(3, 9)
    result = (engine := serve(model, **options)).generate(prompt, 3, **EXACTLY)
    assert (result.cached_tokens, result.exact) == (292 if family in HYBRIDS else 300, bits == 16)
    if bits == 16:
        assert_as_stock(model, prompt, result)
    else:
        # Rounding can make a router choose another expert, so the median prompt is judged.
        prompts = [CHAT[:300] + text(number, 9) for number in range(3, 10)]
        found, expected = (
            torch.stack([x.first_token_logits for x in each.generate_batch(prompts, 1)])
            for each in (engine, serve(model))
        )
        assert (found - expected).abs().mean(1).median() < 0.05 * expected.std()


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma4", "deepseek_v3"])
def test_adapters_and_streamed_weights_work_with_them(serve, family, tmp_path):
    model, prompt = model_of(family), text(0, 70)
    names = "q_proj q_b_proj kv_b_proj k_proj in_proj in_proj_qkv in_proj_a"
    targets = [name for name, _ in model.named_modules() if name.split(".")[-1] in names.split()]
    adapted = save_adapter(model, tmp_path, target_modules=targets)
    engine = serve(model, weight_budget=least_budget(serve, model), max_step_tokens=16)
    engine.load_adapter("a", tmp_path)
    assert engine.support.streamed_layers
    assert_as_stock(adapted, prompt, engine.generate(prompt, 3, adapter="a"))
    assert_as_stock(model, prompt, engine.generate(prompt, 3))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma3_text", "gemma4"])
def test_on_fused_layers_a_hit_has_the_bits_of_a_full_prefill(serve, family):
    engine = serve(model_of(family), dtype=None, max_step_tokens=100)
    assert engine.support.fused_layers == 4
    reply = engine.generate(CHAT, 20, **EXACTLY).token_ids
    prompts = [CHAT + reply + text(3, 9), CHAT[:200] + text(4, 50)]
    for prompt, result in zip(prompts, engine.generate_batch(prompts, 1, **EXACTLY), strict=True):
        full = engine.generate(prompt, 1, GenerationMode.BASELINE)
        assert result.cached_tokens >= 128
        assert torch.equal(result.first_token_logits, full.first_token_logits)


def test_the_cache_holds_latents_and_shared_kv_once(serve):
    assert serve(model_of("deepseek_v3")).support.bytes_per_token == 4 * (32 + 8) * 4
    assert serve(model_of("gemma4")).support.bytes_per_token == 2 * 2 * (16 + 32) * 4


@pytest.mark.parametrize("strategy", ["auto", "cacheblend"])
@pytest.mark.parametrize("family", ["gemma4", "deepseek_v3"])
def test_repair_brings_moved_text_closer_to_a_full_prefill(serve, family, strategy):
    passages, errors = [text(number, 40) for number in range(4)], []
    prompt = [token for passage in passages[::-1] for token in passage] + text(9, 20)
    weight = 200 if strategy == "auto" else 120  # it counts the two that move far twice
    for repaired in (0, 84):
        ratio = repaired / weight
        engine = serve(model_of(family), recompute_strategy=strategy, recompute_ratio=ratio)
        for passage in passages[:3]:
            engine.warm(passage)
        moved, full = engine.generate(prompt, 1), engine.generate(prompt, 1, "baseline")
        assert (moved.exact, moved.moved_tokens) == (False, 120 - repaired)
        errors.append((moved.first_token_logits - full.first_token_logits).norm())
    assert errors[1] < errors[0]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_checkpoint_with_a_vision_tower_serves_its_text_model(family, tokenizer, tmp_path):
    from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

    from scripts.small_models import small_config

    config = small_config(CONFIG_MAPPING[family]())
    if family == "gemma4":
        config.vision_config = small_config(CONFIG_MAPPING["gemma4_vision"]())
    else:
        config.vision_config.depth = 1
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    engine, prompt = KVBoost.from_pretrained(tmp_path, dtype="float32"), text(0, 30)
    assert_as_stock(model, prompt, engine.generate(prompt, 3))
    served = [name for name, _ in engine._client.runner._model.named_modules()]
    assert any("vis" in name for name, _ in model.named_modules())
    assert not any("vision_tower" in name or "visual" in name for name in served)
    assert_no_leak(engine)


def test_a_model_with_exact_reuse_only_loads_with_one_warning_unless_strict(serve):
    with pytest.warns(UserWarning, match="hybrid_moved_text is off. Only exact") as caught:
        assert not serve(model_of("lfm2")).support.moved_text
    assert len(caught) == 1
    with pytest.raises(ModelError, match="cannot be moved in this lfm2 model"):
        serve(model_of("lfm2"), strict=True)


@pytest.mark.parametrize("family", ["lfm2", "gemma4", "deepseek_v3"])
def test_offloading_their_kv_is_refused(serve, family):
    with pytest.raises(OptionError, match="kv_budget cannot serve"):
        serve(model_of(family), kv_budget="10MB")
