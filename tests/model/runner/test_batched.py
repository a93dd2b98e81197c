import copy
import gc
import weakref

import numpy as np
import pytest
import torch

from kvboost import KVBoost
from kvboost.cache.pool import KVPool
from kvboost.kernels import Segment
from kvboost.kernels.native import variants
from kvboost.model import KVMover, make_runner
from kvboost.model.compat import CACHE_NAME
from kvboost.options import Options
from kvboost.step import Rows
from tests.bounds import assert_logits_within_rounding, assert_within_rounding, in_bfloat16
from tests.models import FAMILIES, assert_as_stock, real_model, stock_logits, text, tiny_model

CPU = torch.device("cpu")
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 256}
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": ORIGINAL,
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def build(name):
    if name in SCALINGS:
        return tiny_model(rope_parameters={"rope_type": name, "rope_theta": 1e4, **SCALINGS[name]})
    return real_model() if name == "real" else tiny_model(name)


@pytest.mark.parametrize("dtype", ["float32", None])
@pytest.mark.parametrize("name", [*FAMILIES, *SCALINGS, "real"])
def test_rotated_first_layer_keys_equal_freshly_computed_ones(name, dtype):
    model, tokens, index = build(name), text(0, 30), np.arange(30)
    runner = make_runner(model, CPU, Options(dtype=dtype))
    pool = KVPool(runner.cache_spec, 60 * runner.cache_spec.bytes_per_token, CPU)
    # Only the first layer is compared, so the stock models need no others.
    first = copy.deepcopy(model, {id(layer): None for layer in model.model.layers[1:]})
    del first.model.layers[1:]
    rounded = in_bfloat16(first) if dtype is None else None

    @torch.inference_mode()
    def keys_of(stock_model, start):
        positions = torch.tensor(index + start)[None]
        output = stock_model.model(torch.tensor([tokens]), position_ids=positions)
        return output[CACHE_NAME].layers[0].keys[0]

    for old, new in [(0, 901), (990, 3)]:
        runner.run([Rows(np.array(tokens), index + old, Segment(index, index), 0)], pool)
        KVMover(runner.kernels, pool.kv, *runner.frequencies()).move(
            index, index + 30, index + old, index + new
        )
        moved, fresh = pool.kv[0, 0, :, 30:], keys_of(first, new)
        if dtype == "float32":
            assert (moved - fresh).abs().max() < 1e-5 * fresh.abs().max()
        else:
            assert_within_rounding(moved, fresh, keys_of(rounded, new))
        assert (pool.kv[0, 0, :, :30] - fresh).abs().max() > 0.2 * fresh.abs().max()


@pytest.mark.parametrize("name", [*FAMILIES, *SCALINGS])
def test_a_conversation_grows_past_windows_and_original_lengths(serve, name):
    model, prompt = build(name), text(0, 30)
    engine = serve(model)
    for turn in range(1, 5):
        result = engine.generate(prompt, 20, ignore_eos=True)
        assert_as_stock(model, prompt, result)
        prompt = prompt + result.token_ids + text(turn, 80)
    assert result.cached_tokens > 240


@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_callers_model_is_left_unchanged(family, dtype, tokenizer):
    model = tiny_model(family).train()
    before = stock_logits(model, text(0, 60))
    config, modules = model.config.to_dict(), list(model.modules())
    with KVBoost(model, tokenizer, dtype=dtype) as engine:
        engine.generate(text(1, 60), 4)
        assert torch.equal(stock_logits(model, text(0, 60)), before)
    assert torch.equal(stock_logits(model, text(0, 60)), before)
    assert (model.config.to_dict(), list(model.modules())) == (config, modules)
    assert model.training
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_weights_keep_the_checkpoints_precision(serve, dtype):
    model = tiny_model(attention_bias=True, mlp_bias=True, hidden_act="gelu")
    for parameter in model.parameters():
        parameter.copy_((parameter * 1.003).to(dtype))
    expected, rounded = (stock_logits(x, text(0, 80))[0] for x in (model, in_bfloat16(model)))
    result = serve(model.to(dtype), dtype=None).generate(text(0, 80), 1)
    assert_within_rounding(result.first_token_logits, expected, rounded)


def test_the_native_path_keeps_only_packed_weights(tokenizer):
    model = tiny_model(dtype=torch.bfloat16)
    matrices = [weakref.ref(p.untyped_storage()) for p in model.parameters() if p.dim() == 2]
    engine = KVBoost(model, tokenizer)
    del model
    gc.collect()
    assert not any(matrix() is not None for matrix in matrices)
    assert engine.verify_correctness()


@pytest.mark.parametrize("consume", [False, True])
def test_a_model_gives_up_its_weights_only_when_told_to(tokenizer, consume):
    model = tiny_model(dtype=torch.bfloat16)
    expected = KVBoost(tiny_model(dtype=torch.bfloat16), tokenizer).generate(text(0, 40), 1)
    result = KVBoost(model, tokenizer, consume=consume).generate(text(0, 40), 1)
    assert torch.equal(result.first_token_logits, expected.first_token_logits)
    assert {each.numel() == 0 for each in linear_weights(model)} == {consume}


def test_from_pretrained_keeps_one_copy_of_the_weights(tokenizer, tmp_path):
    class RetentionTracker(KVBoost):
        def __init__(self, model, tokenizer, **options):
            super().__init__(model, tokenizer, **options)
            self.left = sum(each.numel() for each in linear_weights(model))

    tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert RetentionTracker.from_pretrained(tmp_path).left == 0


def linear_weights(model):
    return [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]


def test_the_callers_autocast_does_not_reach_the_cache(serve, model):
    with torch.autocast("cpu"):
        result = serve().generate(text(0, 40), 4)
    assert_as_stock(model, text(0, 40), result)


@pytest.mark.parametrize("variant", variants())
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fused_layer_is_bit_identical_to_its_modules(serve, monkeypatch, family, variant):
    monkeypatch.setenv("KVBOOST_KERNELS", variant)
    plain, hooked, calls = tiny_model(family), tiny_model(family), []
    plain(torch.tensor([[1]]), output_hidden_states=True)
    for layer in hooked.model.layers:  # a hook must fire, so its layer is left as it is
        layer.mlp.register_forward_hook(lambda *_: calls.append(1))
    results = []
    for model, fused in ((plain, 3), (hooked, 0)):
        engine = serve(model, dtype=None)
        assert engine.support.fused_layers == fused
        engine.warm(text(0, 300))
        results.append(engine.generate([1, *text(0, 320)], 1))
    assert calls
    assert results[0].spans == results[1].spans
    assert torch.equal(results[0].first_token_logits, results[1].first_token_logits)


@pytest.mark.parametrize("strategy", ["auto", "cacheblend"])
@pytest.mark.parametrize("unfused", range(4))
def test_fused_layers_run_around_one_that_is_not(serve, unfused, strategy):
    plain, mixed, results = tiny_model(num_hidden_layers=4), tiny_model(num_hidden_layers=4), []
    mixed.model.layers[unfused].register_forward_hook(lambda *_: None)
    for model, fused in ((plain, 4), (mixed, 3)):
        engine = serve(model, dtype=None, recompute_strategy=strategy)
        assert engine.support.fused_layers == fused
        engine.warm(text(0, 300))
        results.append(engine.generate([1, *text(0, 320)], 3))
    assert results[0].token_ids == results[1].token_ids
    assert torch.equal(results[0].first_token_logits, results[1].first_token_logits)


def test_a_layer_that_computes_something_else_is_not_fused():
    assert make_runner(tiny_model(hidden_act="gelu"), CPU, Options()).fused_layers == 0
    assert make_runner(real_model(), CPU, Options()).fused_layers == 30


def test_a_layer_of_other_modules_keeps_the_general_path(serve):
    model = tiny_model()
    model.model.layers[1].input_layernorm = torch.nn.RMSNorm(64, 1e-6)
    engine = serve(model, dtype=None)
    logits = engine.generate(text(0, 40), 1).first_token_logits
    assert_logits_within_rounding(logits, model, text(0, 40))
    assert engine.support.fused_layers == 2
