"""GGUF files of hybrids, Gemma 4 and MLA models, against the stock model and llama.cpp."""

import pytest
import torch

from kvboost import KVBoost, ModelError
from kvboost.model import kv_bytes_per_token
from kvboost.model.loaders.gguf import GgufFile
from kvboost.model.loaders.gguf_config import config_of
from kvboost.model.loaders.gguf_header import read_header
from kvboost.options import Options
from tests import gguf_layer_files
from tests.families import stock
from tests.gguf_files import llama_cpp_logits, quantize, rewrite
from tests.gguf_layer_files import write_layered_gguf
from tests.model.loaders.test_gguf import (
    WORDS,
    assert_as_llama_cpp,
    bits_per_weight,
    check_with_llama_cpp,
)
from tests.model.test_families import ORIGINAL, scaled
from tests.models import text, tiny_model
from tests.tools import needs_transformers

WIDE = {"hidden_size": 256, "num_hidden_layers": 4}  # K-quants need multiples of 256 inputs
MLP = {"intermediate_size": 256}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"] * 2}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 8}
QWEN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
GEMMA = MLP | {"head_dim": 64, "global_head_dim": 128, "sliding_window": 40}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA |= {"vocab_size_per_layer_input": 258, "final_logit_softcapping": 20.0}
MLA = MLP | EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 256, "v_head_dim": 64}
MLA |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "first_k_dense_replace": 1}
MODELS = {
    "qwen35": ("qwen3_5_text", QWEN | MLP),
    "qwen35moe": (
        "qwen3_5_moe_text",
        QWEN | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 256},
    ),
    "lfm2": ("lfm2", MLP | {"layer_types": ["conv", "full_attention"] * 2}),
    "gemma4": ("gemma4_text", GEMMA | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4 with experts": (
        "gemma4_text",
        GEMMA
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
        | {"hidden_size_per_layer_input": 0},
    ),
    "deepseek2, V2": (
        "deepseek_v2",
        MLA
        | {"q_lora_rank": None, "n_routed_experts": 4}
        | scaled("yarn", mscale=0.707, mscale_all_dim=0.707, **ORIGINAL),
    ),
    "deepseek2, V3": (
        "deepseek_v3",
        MLA
        | {"q_lora_rank": 256, "n_routed_experts": 8, "n_group": 2, "topk_group": 1}
        | scaled("yarn", mscale=1.0, mscale_all_dim=1.0, **ORIGINAL),
    ),
}


@pytest.fixture(autouse=True)
def _needs_these_models():
    needs_transformers("5.27", "these models on the kernels")


def model_of(name, **changes):
    """Its weights are so small that the layers do not amplify rounding."""
    family, settings = MODELS[name]
    model, chance = (
        tiny_model(family, **WIDE | settings | changes),
        torch.Generator().manual_seed(1),
    )
    for key, x in model.state_dict().items():
        if key.endswith(("layer_scalar", "e_score_correction_bias", "scale")):
            x.copy_(1 + 0.1 * torch.randn(x.shape, generator=chance))
        elif key.endswith("A_log"):
            x.sub_(3)  # so that the state lasts
        elif "gemma4" in name and key.endswith(("q_norm.weight", "embed_tokens.weight")):
            x.mul_(0.2)  # its attention does not scale queries
        elif "gemma4" in name and ".post_" in key:
            x.mul_(0.1)  # these norms set the size of each update
        elif key.endswith("linear_attn.norm.weight"):
            x.mul_(0.4)  # as does this one
        elif "qwen" in name and "norm" in key and "linear_attn" not in key:
            x.sub_(1)
        elif x.ndim > 1 and not any(
            part in key for part in ("embed", "conv1d", "conv.conv", "head")
        ):
            x.mul_(0.25)
    return model


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_file_matches_the_stock_model_and_llama_cpp(tmp_path, name, merged):
    model, ids = model_of(name), text(0, 150)
    path = write_layered_gguf(model, WORDS, tmp_path / "a.gguf", merged)
    logits = KVBoost.from_pretrained(path, dtype="float32").generate(ids, 1).first_token_logits
    assert (logits - stock(model, ids)[-1]).abs().max() < 3e-3 * logits.std()
    assert (logits - llama_cpp_logits(path, ids)[-1]).abs().max() < 0.03 * logits.std()


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])  # with gated queries, and two head sizes
def test_a_fused_qkv_tensor_is_split(tmp_path, name):
    path = write_layered_gguf(model_of(name), WORDS, tmp_path / "a.gguf")
    assert_as_llama_cpp(path := rewrite(path, fuse_qkv=True))
    assert not getattr(GgufFile(path).config(), "attention_k_eq_v", False)


@pytest.mark.parametrize("name", MODELS)
def test_a_quantized_file_stays_packed_and_agrees_with_llama_cpp(tmp_path, name, caplog):
    # Each program's rounding could choose other experts, so where it is likely to, all are used.
    changes = {"qwen35moe": {"num_experts_per_tok": 4}, "gemma4 with experts": {"top_k_experts": 4}}
    model = model_of(name, **changes.get(name, {}))
    path = write_layered_gguf(model, WORDS, tmp_path / "a.gguf", merged=name == "qwen35")
    engine = check_with_llama_cpp(quantize(path, "Q4_K_M"))
    layers = engine._client.runner._model.model.layers
    assert all(min(bits_per_weight(layer)) < 5 for layer in layers)
    assert "expanded" not in caplog.text
    assert engine.support.shared_passes
    assert (engine.support.fused_layers == 4) == (name in ("qwen35", "qwen35moe", "gemma4"))


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "gemma4", "deepseek2, V3"])
def test_the_size_of_kv_from_the_config_is_what_the_pool_takes(tmp_path, name):
    path = write_layered_gguf(model_of(name), WORDS, tmp_path / "a.gguf")
    engine = KVBoost.from_pretrained(path, dtype="bfloat16")
    assert kv_bytes_per_token(str(path), Options()) == engine.support.bytes_per_token


def test_a_layer_for_multi_token_prediction_is_left_out(tmp_path, monkeypatch):
    def with_another_layer(config, tensors, merged):
        tensors["blk.4.nextn.enorm.weight"] = torch.ones(256)
        more = {"block_count": 5, "nextn_predict_layers": 1}
        return gguf_layer_files._qwen35(config, tensors, merged) | more

    monkeypatch.setitem(gguf_layer_files.CONVERTERS, "qwen35", with_another_layer)
    path = write_layered_gguf(model_of("qwen35"), WORDS, tmp_path / "a.gguf")
    assert KVBoost.from_pretrained(path).support.layers == 4


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attention.temperature_scale": 0.1}, "scales queries by position"),
        ({"expert_gating_func": 3}, "expert routing"),
        ({"expert_weights_norm": True}, "expert routing"),
        ({"attention.kv_lora_rank": None}, "lacks 'attention.kv_lora_rank'"),
    ],
)
def test_what_the_stock_model_cannot_express_is_refused(tmp_path, change, reason):
    header = read_header(write_layered_gguf(model_of("deepseek2, V2"), WORDS, tmp_path / "a.gguf"))
    metadata = header.metadata | {f"deepseek2.{key}": x for key, x in change.items()}
    metadata = {key: x for key, x in metadata.items() if x is not None}
    with pytest.raises(ModelError, match=reason):
        config_of(metadata, {name: x.shape for name, x in header.tensors.items()}, None)
