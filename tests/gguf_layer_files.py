"""Writes hybrids, Gemma 4 and MLA models in float32, as llama.cpp's converter lays them out."""

import gguf
import torch

from tests.gguf_files import SIZES, add_tokenizer, finish

ARCHITECTURES = {
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "lfm2": "lfm2",
    "gemma4_text": "gemma4",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
}
OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
}


def write_layered_gguf(model, tokenizer, path, merged=False):
    """With `merged`, tensors that newer files join are joined."""
    config, family = model.config, ARCHITECTURES[model.config.model_type]
    kind = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, x in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            own = OWN_NAMES.get(name.split(".", 3)[-1])
            stored = own and f"blk.{name.split('.')[2]}.{own}"
            tensors[stored or names.get_name(name, (".weight", ".bias"))] = x.float()
    settings = {key: vars(config).get(name) for key, name in SIZES.items()}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings |= CONVERTERS[family](config, tensors, merged)
    for name in [] if merged else [x for x in tensors if "gate_up" in x]:
        gate, up = tensors.pop(name).chunk(2, 1)
        tensors |= {name.replace("gate_up", "gate"): gate, name.replace("gate_up", "up"): up}

    writer = gguf.GGUFWriter(path, family)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    adders |= {bool: writer.add_bool, str: writer.add_string}
    for key, value in settings.items():
        if value is not None:
            adders[type(value)](f"{family}.{key}", value)
    add_tokenizer(writer, tokenizer, "default")
    for name, x in tensors.items():
        writer.add_tensor(name, x.contiguous().numpy())
    finish(writer)
    return path


def _qwen35(config, tensors, merged):
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys = 2 * key_heads * config.linear_key_head_dim

    def tiled(x):
        return x.unflatten(0, (key_heads, heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

    for name, x in tensors.items():
        part = name.split(".")[2] if name.startswith("blk") else name
        if part in ("attn_qkv", "ssm_conv1d"):
            tensors[name] = torch.cat([x[:keys], tiled(x[keys:])]).squeeze()
        elif part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt", "ssm_a"):
            tensors[name] = tiled(-x.exp() if part == "ssm_a" else x)
        elif part == "ssm_out":
            tensors[name] = tiled(x.T).T
        elif "norm" in part and part != "ssm_norm":
            tensors[name] = x + 1
        elif part == "ffn_gate_inp_shexp":
            tensors[name] = x[0]
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    has_experts = hasattr(config, "num_experts")
    for layer in [x.removesuffix(".ssm_a") for x in tensors if x.endswith(".ssm_a")]:
        for whole, parts in joins.items() if merged and not has_experts else ():
            joined = [tensors.pop(f"{layer}.{part}.weight") for part in parts]
            tensors[f"{layer}.{whole}.weight"] = torch.cat(joined)
    return {
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": config.layer_types.index("full_attention") + 1,
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * config.linear_value_head_dim,
        "expert_count": getattr(config, "num_experts", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }


def _lfm2(config, tensors, merged):
    tensors |= {name: x.squeeze(1) for name, x in tensors.items() if "shortconv.conv" in name}
    return {
        "attention.head_count_kv": [
            config.num_key_value_heads * (x != "conv") for x in config.layer_types
        ],
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "feed_forward_length": len(tensors["blk.0.ffn_up.weight"]),
        "shortconv.l_cache": config.conv_L_cache,
    }


def _gemma4(config, tensors, merged):
    layers = [config.per_layer_config[n] for n in range(config.num_hidden_layers)]
    sliding, full = layers[0].head_dim, layers[-1].head_dim
    tensors["rope_freqs.weight"] = torch.where(torch.arange(full // 2) < full // 8, 1.0, 1e30)
    return {
        "attention.sliding_window_pattern": [x == "sliding_attention" for x in config.layer_types],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "feed_forward_length": [len(tensors[f"blk.{n}.ffn_up.weight"]) for n in range(len(layers))],
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    } | {
        key + suffix: size
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        for suffix, size in (("", full), ("_swa", sliding))
    }


def _deepseek2(config, tensors, merged):
    for name in [x for x in tensors if "attn_kv_b" in x]:
        heads = tensors.pop(name).unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.tensor_split([config.qk_nope_head_dim], 1)
        tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    rope = config.rope_parameters
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank or 0,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_count": config.n_routed_experts,
        "expert_shared_count": config.n_shared_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_gating_func": 2 if config.model_type == "deepseek_v3" else 1,
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
    }


CONVERTERS = {"qwen35": _qwen35, "qwen35moe": _qwen35, "lfm2": _lfm2}
CONVERTERS |= {"gemma4": _gemma4, "deepseek2": _deepseek2}
