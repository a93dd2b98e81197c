"""The config of the GGUF architectures whose layers differ from one another, or have MLA.

Each function takes the architecture's metadata, the tensors' shapes and the RoPE parameters. It
returns the `model_type`, and the settings that `gguf_config.py` does not give to every model.
"""

from collections.abc import Callable, Mapping
from typing import Any

from kvboost.errors import ModelError

Settings = dict[str, Any]
Reader = Callable[[Mapping[str, Any], Mapping[str, Any], Settings], tuple[str, Settings]]

SOFTMAX, SIGMOID = 1, 2  # values of `expert_gating_func`


def _qwen35(
    gguf: Mapping[str, Any], shapes: Mapping[str, Any], rope: Settings
) -> tuple[str, Settings]:
    layers = range(gguf["block_count"])
    is_recurrent = [f"blk.{number}.ssm_a" in shapes for number in layers]
    rope["partial_rotary_factor"] = gguf["rope.dimension_count"] / gguf["attention.key_length"]
    rope["mrope_section"] = gguf["rope.dimension_sections"][:3]
    settings = {
        "layer_types": ["linear_attention" if x else "full_attention" for x in is_recurrent],
        "num_key_value_heads": _largest(gguf["attention.head_count_kv"]),
        "linear_conv_kernel_dim": gguf["ssm.conv_kernel"],
        "linear_num_key_heads": gguf["ssm.group_count"],
        "linear_key_head_dim": gguf["ssm.state_size"],
        "linear_num_value_heads": gguf["ssm.time_step_rank"],
        "linear_value_head_dim": gguf["ssm.inner_size"] // gguf["ssm.time_step_rank"],
    }
    if not gguf.get("expert_count"):
        return "qwen3_5_text", settings | {"intermediate_size": gguf["feed_forward_length"]}
    return "qwen3_5_moe_text", settings | {
        "num_experts": gguf["expert_count"],
        "num_experts_per_tok": gguf["expert_used_count"],
        "moe_intermediate_size": gguf["expert_feed_forward_length"],
        "shared_expert_intermediate_size": shapes["blk.0.ffn_up_shexp.weight"][0],
    }


def _lfm2(
    gguf: Mapping[str, Any], shapes: Mapping[str, Any], rope: Settings
) -> tuple[str, Settings]:
    if gguf.get("attention.sliding_window"):
        raise ModelError("an lfm2 GGUF file with a sliding window is not supported")
    kv_heads = gguf["attention.head_count_kv"]  # 0 in a convolution layer
    return "lfm2", {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": gguf["shortconv.l_cache"],
        "norm_eps": gguf["attention.layer_norm_rms_epsilon"],
        "intermediate_size": gguf["feed_forward_length"],
        "block_auto_adjust_ff_dim": False,
    }


def _gemma4(
    gguf: Mapping[str, Any], shapes: Mapping[str, Any], rope: Settings
) -> tuple[str, Settings]:
    slides = gguf["attention.sliding_window_pattern"]
    sliding, full = slides.index(True), slides.index(False)
    kv_heads, sizes = (
        x if isinstance(x := gguf[key], list) else [x] * len(slides)
        for key in ("attention.head_count_kv", "feed_forward_length")
    )
    local = {"rope_type": "default", "rope_theta": gguf.get("rope.freq_base_swa", 10_000.0)}
    full_layer = {"head_dim": gguf["attention.key_length"], "num_key_value_heads": kv_heads[full]}
    settings = {
        "layer_types": ["sliding_attention" if x else "full_attention" for x in slides],
        "sliding_window": gguf["attention.sliding_window"],
        "head_dim": gguf["attention.key_length_swa"],
        "num_key_value_heads": kv_heads[sliding],
        "per_layer_config": {number: full_layer for number, x in enumerate(slides) if not x},
        "attention_k_eq_v": all(f"blk.{full}.attn_{x}.weight" not in shapes for x in ("v", "qkv")),
        "num_kv_shared_layers": gguf.get("attention.shared_kv_layers", 0),
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "hidden_size_per_layer_input": gguf["embedding_length_per_layer_input"],
        "vocab_size_per_layer_input": shapes["token_embd.weight"][0],
        "final_logit_softcapping": gguf.get("final_logit_softcapping", 30.0) or None,
    }
    if gguf.get("expert_count"):
        settings |= {
            "enable_moe_block": True,
            "num_experts": gguf["expert_count"],
            "top_k_experts": gguf["expert_used_count"],
            "moe_intermediate_size": gguf["expert_feed_forward_length"],
        }
    return "gemma4_text", settings


def _deepseek2(
    gguf: Mapping[str, Any], shapes: Mapping[str, Any], rope: Settings
) -> tuple[str, Settings]:
    if gguf.get("attention.temperature_scale"):
        raise ModelError("a deepseek2 GGUF file that scales queries by position is not supported")
    if rope.get("mscale_all_dim"):  # which these files store divided by ten
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    # Files from before llama.cpp cached latents give the sizes of expanded heads as the plain ones.
    key_dim, value_dim = (
        gguf.get(f"attention.{x}_length_mla") or gguf[f"attention.{x}_length"]
        for x in ("key", "value")
    )
    groups = gguf.get("expert_group_count") or 1
    settings = {
        "num_key_value_heads": gguf["attention.head_count"],
        "q_lora_rank": gguf.get("attention.q_lora_rank") or None,
        "kv_lora_rank": gguf["attention.kv_lora_rank"],
        "qk_rope_head_dim": gguf["rope.dimension_count"],
        "qk_nope_head_dim": key_dim - gguf["rope.dimension_count"],
        "head_dim": gguf["rope.dimension_count"],
        "v_head_dim": value_dim,
        "intermediate_size": gguf["feed_forward_length"],
        "first_k_dense_replace": gguf.get("leading_dense_block_count", 0),
        "n_routed_experts": gguf.get("expert_count", 0),
        "n_shared_experts": gguf["expert_shared_count"],
        "num_experts_per_tok": gguf.get("expert_used_count", 0),
        "moe_intermediate_size": gguf["expert_feed_forward_length"],
        "routed_scaling_factor": gguf.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": gguf.get("expert_weights_norm", False),
        "n_group": groups,
        "topk_group": gguf.get("expert_group_used_count") or 1,
    }
    has_bias = any(name.endswith("exp_probs_b.bias") for name in shapes)
    gating = gguf.get("expert_gating_func") or (SIGMOID if has_bias else SOFTMAX)
    if gating == SIGMOID:
        return "deepseek_v3", settings
    if gating != SOFTMAX or settings["norm_topk_prob"]:
        raise ModelError("the expert routing of this deepseek2 GGUF file is not supported")
    return "deepseek_v2", settings | {
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy"
    }


def _largest(sizes: int | list[int]) -> int:
    return max(sizes) if isinstance(sizes, list) else sizes


CONFIG_READERS: dict[str, Reader] = {
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "lfm2": _lfm2,
    "gemma4": _gemma4,
    "deepseek2": _deepseek2,
}
