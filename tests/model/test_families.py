"""Tests of every named family against the stock model. scripts/survey_models.py covers the rest."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama

from kvboost import KVBoost, ModelError, OptionError, PromptError
from kvboost.model.compat import CACHE_NAME, has_transformers
from kvboost.model.layers import recurrent
from scripts.small_models import small_model
from tests.families import check_family, check_rotation, stock
from tests.models import assert_as_stock, real_model, real_tokenizer, text, tiny_model
from tests.server.hosts import until
from tests.tools import needs_transformers

ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 128}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [1.0, 2, 5, 9]}
WINDOW = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def phi3(threshold, **more):
    rotary = LONGROPE | {
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": threshold,
    }
    return tiny_model(
        "phi3", rope_parameters=rotary, original_max_position_embeddings=threshold, **more
    )


def gemma4_with_experts():
    needs_transformers("5.27", "gemma4 on the kernels")
    return tiny_model(
        "gemma4_text",
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
        enable_moe_block=True,
        head_dim=16,
        global_head_dim=32,
        sliding_window=40,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
    )


VARIANTS = {
    "linear": lambda: tiny_model(**scaled("linear", factor=4.0)),
    "yarn": lambda: tiny_model(**scaled("yarn", **ORIGINAL)),
    "llama3": lambda: tiny_model(
        **scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
    ),
    "longrope": lambda: phi3(100),
    "dynamic": lambda: tiny_model(**scaled("dynamic", factor=4.0)),
    "qwen2 with a window": lambda: tiny_model("qwen2"),
    "qwen2_moe with a window": lambda: tiny_model(
        "qwen2_moe", shared_expert_intermediate_size=32, **WINDOW, **EXPERTS
    ),
    "phimoe with a window": lambda: tiny_model("phimoe", sliding_window=40, num_local_experts=4),
    "gemma2 with a tight cap": lambda: tiny_model(
        "gemma2",
        head_dim=16,
        attn_logit_softcapping=0.5,
        query_pre_attn_scalar=4,
        attn_implementation="eager",
    ),
    "gemma4 with experts and one projection for keys and values": gemma4_with_experts,
    "falcon with alibi": lambda: tiny_model("falcon", alibi=True),
}
MOVED = (
    "llama qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text gemma3 mistral mixtral phi phi3 "
    "stablelm internlm3 gpt_neox falcon smollm3 olmo olmo2 olmo3 granite gpt_oss cohere2 glm4 "
    "gemma4 gemma4_unified gemma3n_text deepseek_v2 deepseek_v3 mimo_v2_flash llama4_text gptj "
    "hunyuan_v1_dense"
)
FIXED = (
    "gpt2",
    "gpt_neo",
    "opt",
    "bloom",
    "mpt",
    "falcon with alibi",
)
RECURRENT = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h", "mamba")
NEW_LAYERS = {*MOVED.split()[MOVED.split().index("gemma4") :], *RECURRENT[:-1]}


@pytest.mark.parametrize("name", dict.fromkeys([*MOVED.split(), *VARIANTS, *FIXED, *RECURRENT]))
def test_a_family_matches_the_stock_model(serve, name):
    if name == "internlm3":
        needs_transformers("5.23", "the internlm3 architecture")
    if name in NEW_LAYERS:
        needs_transformers("5.27", f"{name} on the kernels")
    model, moves = VARIANTS.get(name, lambda: small_model(name))(), name not in FIXED + RECURRENT
    if name == "falcon":  # which did not use the attention interface before
        moves = has_transformers("5.25")
    engine = serve(model, strict=moves)
    assert engine.support.moved_text == moves
    assert (engine.support.exact_prefix == "snapshots") == (name in RECURRENT)
    check_family(model, engine)
    if engine.support.shared_passes:
        check_family(model, serve(model, strict=moves, dtype=None))


def test_the_docs_have_each_family_where_it_belongs():
    lines = (Path(__file__).parents[2] / "docs" / "models.md").read_text().splitlines()
    cells = [line.strip("| ").replace("*", "").split(" | ") for line in lines if line[:2] == "| "]
    listed = {name: row[0] for row in cells for name in row[-1].split(", ")}
    assert {listed[name] for name in MOVED.split()} == {"moved"}
    assert {listed[name] for name in FIXED if " " not in name} == {"exact only"}
    assert {listed[name] for name in RECURRENT} == {"exact only, by snapshots"}


def test_a_sequence_that_passes_the_longrope_threshold_is_prefilled_again(serve):
    model = phi3(100)
    engine, prompts = serve(model), [text(0, 95), text(0, 95) + text(1, 30), text(2, 20)]
    for prompt, result in zip(
        prompts, engine.generate_batch(prompts, 12, ignore_eos=True, logprobs=0), strict=True
    ):
        for count, found in enumerate(result.logprobs):
            logits = stock(model, prompt + result.token_ids[:count])[-1]
            assert found.logprob == pytest.approx(
                float(logits.log_softmax(-1)[found.token]), abs=1e-3
            )
    assert engine.generate(text(0, 90), 1).cached_tokens == 89
    check_rotation(engine._client.runner, 1e-3, rope_length=101, new=500)


def test_dynamic_scaling_continues_past_the_configured_length(serve):
    model = tiny_model(max_position_embeddings=100, **scaled("dynamic", factor=4.0))
    engine, prompts = serve(model), [text(0, length) for length in (95, 130, 160, 20)]
    assert engine.context_length == 400
    for again in (False, True):
        for prompt, result in zip(
            prompts, engine.generate_batch(prompts, 12, ignore_eos=True, logprobs=0), strict=True
        ):
            options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
            generated = copy.deepcopy(model).generate(
                torch.tensor([prompt]), eos_token_id=None, **options
            )
            expected = torch.cat(generated.logits).log_softmax(-1).max(-1).values.tolist()
            assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=1e-3)
            assert not again or result.cached_tokens == len(prompt) - 1


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_text_moves_and_heals_past_the_scaling_threshold(serve, kind):
    dynamic = {"max_position_embeddings": 100, **scaled("dynamic", factor=4.0)}
    model = (
        phi3(100, num_hidden_layers=1)
        if kind == "longrope"
        else tiny_model(num_hidden_layers=1, **dynamic)
    )
    engine, prompt = serve(model, heal=True, recompute_strategy="none"), text(1, 90) + text(0, 110)
    engine.warm(text(0, 200))
    result = engine.generate(prompt, 3)  # with one layer, a key depends only on its position
    torch.testing.assert_close(
        result.first_token_logits, stock(model, prompt)[-1], atol=1e-3, rtol=0
    )
    until(lambda: engine.cache_stats()["healed_requests"])
    assert (result.moved_tokens > 80, engine.generate(prompt, 1).exact) == (True, True)


def test_output_with_a_different_rope_scaling_for_each_token_is_not_cached(serve):
    engine = serve(tiny_model(max_position_embeddings=100, **scaled("dynamic", factor=4.0)))
    engine.generate(text(0, 90), 60, ignore_eos=True)
    assert engine.cache_stats()["cached_slots"] == 100


@pytest.mark.parametrize(
    "make",
    [lambda: tiny_model("roberta", is_decoder=True, pad_token_id=1), lambda: dory("last_loop")],
)
def test_a_model_whose_decode_differs_from_its_prefill_is_refused(serve, make):
    with pytest.raises(ModelError, match="chunked prefill differs from its full prefill"):
        serve(make(), strict=False)


def dory(mode):
    needs_transformers("5.24", "the dory architecture")
    config = small_model("dory").config
    config.recurrent_kv_cache_mode = mode
    return AutoModelForCausalLM.from_config(config).eval()


class ReversedRope(modeling_llama.LlamaAttention):
    """Attention of an unknown family, whose RoPE rotates in the opposite direction."""

    def forward(self, hidden_states, position_embeddings, **kwargs):
        cos, sin = position_embeddings
        return super().forward(hidden_states, (cos, -sin), **kwargs)


class UnknownRope(modeling_llama.LlamaAttention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        return super().forward(hidden_states, [x.flip(-1) for x in position_embeddings], **kwargs)


class PositionsFromCache(modeling_llama.LlamaAttention):
    """Attention that changes far into a sequence, and takes its positions from the cache."""

    def forward(self, hidden_states, **kwargs):
        cache = kwargs.get(CACHE_NAME)
        start = cache.get_seq_length(self.layer_idx) if cache is not None else 0
        far = torch.arange(hidden_states.shape[1])[:, None] + start > 100
        return super().forward(hidden_states * (1 + far), **kwargs)


@pytest.mark.parametrize(
    ("kind", "moves", "shares"),
    [(ReversedRope, True, True), (UnknownRope, False, True), (PositionsFromCache, False, False)],
)
def test_an_unknown_model_gets_the_features_that_the_probe_verifies(serve, kind, moves, shares):
    model = tiny_model()
    model.model.layers[1].self_attn.__class__ = kind
    engine = serve(model, strict=False)
    assert (engine.support.moved_text, engine.support.shared_passes) == (moves, shares)
    check_family(model, engine)
    check_family(model, serve(model, strict=False, dtype=None))


def test_state_that_the_kernels_do_not_compute_sends_a_hybrid_to_the_fallback(serve, monkeypatch):
    """Here that state is too faint for the logits to show that it is missed."""
    needs_transformers("5.27", "qwen3_5 on the kernels")
    model = small_model("qwen3_5_text")
    for name, x in model.named_parameters():
        x.add_(9 * name.endswith("A_log"))
    monkeypatch.delitem(recurrent.REPLACEMENTS, "torch_chunk_gated_delta_rule")
    monkeypatch.setattr(recurrent, "_rebound", recurrent._rebound.__wrapped__)
    assert "recurrent state of a kind" in serve(model).support.reason


def test_internlm2_is_loaded_as_a_llama(tmp_path, tokenizer):
    model, tensors = tiny_model(tie_word_embeddings=False), {}
    names = {"self_attn.o_proj": "attention.wo", "input_layernorm": "attention_norm"}
    names |= {
        f"mlp.{x}_proj": f"feed_forward.w{n}" for n, x in enumerate(("gate", "down", "up"), 1)
    }
    names |= {"post_attention_layernorm": "ffn_norm"}
    for number, layer in enumerate(model.model.layers):
        q, k, v = (getattr(layer.self_attn, f"{x}_proj").weight.chunk(2) for x in "qkv")
        weights = {"attention.wqkv": torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])}
        weights |= {new: layer.get_submodule(old).weight for old, new in names.items()}
        tensors |= {f"model.layers.{number}.{name}.weight": x for name, x in weights.items()}
    ends = {"model.tok_embeddings": model.model.embed_tokens, "model.norm": model.model.norm}
    tensors |= {
        f"{name}.weight": x.weight for name, x in (ends | {"output": model.lm_head}).items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    settings = model.config.to_dict() | {
        "model_type": "internlm2",
        "bias": False,
        "rope_theta": 1e4,
    }
    settings |= {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rope_parameters": None}
    settings["auto_map"] = {"AutoConfig": "configuration_internlm2.InternLM2Config"}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    tokenizer.save_pretrained(tmp_path)
    engine = KVBoost.from_pretrained(tmp_path, dtype="float32")
    assert engine.context_length == 2048
    check_family(model, engine)


def test_gpt2_with_its_real_weights():
    model, prompt = AutoModelForCausalLM.from_pretrained("gpt2"), "The tide came in at noon. " * 8
    with pytest.warns(UserWarning, match="not rotary. Only exact prefixes"):
        engine = KVBoost.from_pretrained("gpt2", strict=False, dtype="float32")
    ids = AutoTokenizer.from_pretrained("gpt2").encode(prompt + "At dusk")
    engine.warm(prompt)
    assert_as_stock(model, ids, result := engine.generate(prompt + "At dusk", 8))
    assert result.cached_tokens > 50
    assert engine.generate("Log: " + prompt, 1).exact
    with pytest.raises(PromptError, match="no chat template"):
        engine.generate([{"role": "user", "content": "Hello"}])
    with pytest.raises(OptionError, match="position_offset must be 0"):
        engine.warm(prompt, 5)
    assert KVBoost(model, engine.tokenizer, strict=False).verify_correctness(8)


def test_smollm2_with_its_real_weights(serve):
    check_family(real_model(), serve(real_model(), real_tokenizer()))


def test_a_strict_engine_leaves_a_refused_model_intact(tokenizer):
    model = small_model("bloom").bfloat16()
    before = stock(model, text(0, 20))
    with pytest.raises(ModelError, match=r"cannot be moved in this bloom model.*strict=False"):
        KVBoost(model, tokenizer, strict=True, consume=True)
    assert torch.equal(stock(model, text(0, 20)), before)


def test_gpt_oss_is_read_from_mxfp4(tmp_path, tokenizer):
    model, values = small_model("gpt_oss").bfloat16(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors, generator = dict(model.state_dict()), torch.Generator().manual_seed(0)
    for name in [x for x in tensors if x.endswith(("gate_up_proj", "down_proj"))]:
        quants = torch.randint(16, (weight := tensors.pop(name)).mT.shape, generator=generator)
        weight.copy_(torch.cat([values, -values])[quants].mT / 16)
        blocks = (quants[..., ::2] | quants[..., 1::2] << 4).byte().unflatten(2, (-1, 16))
        tensors |= {
            f"{name}_blocks": blocks,
            f"{name}_scales": torch.full_like(blocks[..., 0], 127 - 4),
        }
    (config := copy.deepcopy(model.config)).quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    check_family(model.float(), KVBoost.from_pretrained(tmp_path))
