"""Builds a small random model of any causal architecture, by shrinking its default config."""

from copy import deepcopy
from dataclasses import fields
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

BOS, EOS, VOCABULARY = 256, 257, 258
LAYERS, WINDOW, MAX_PARAMETERS = 4, 48, 5_000_000
DEPTHS = """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
    num_decoder_layers num_encoder_layers"""
NAMES_BY_SIZE = {
    1: "n_group topk_group num_expert_group n_groups first_k_dense_replace num_dense_layers",
    2: """num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts
        max_window_layers zero_expert_num""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads
        swa_num_attention_heads linear_num_heads linear_num_value_heads""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim qk_rope_head_dim
        mamba_n_heads mamba_num_heads index_n_heads indexer_n_heads index_num_heads""",
    16: """head_dim d_head dim_head kv_channels swa_head_dim v_head_dim qk_nope_head_dim
        index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim
        mamba_d_state mamba_d_head mamba_head_dim state_size ssm_state_size query_pre_attn_scalar
        hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank loop_gate_rank""",
    32: """moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size router_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size q_lora_rank kv_lora_rank
        moe_shared_expert_intermediate_size o_lora_rank chunk_size mamba_chunk_size
        embedding_size input_embedding_size output_embedding_size""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size index_topk
        attention_chunk_size keep_window_size indexer_budget local_attention_window_len""",
    64: """hidden_size d_model n_embd emb_dim embedding_dim word_embed_proj_dim hidden_size_global
        adapter_in_dim adapter_out_dim adapter_input_size downsample_hidden_size""",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size
        first_dense_intermediate_size mlp_only_intermediate_size decoder_ffn_dim encoder_ffn_dim
        mlp_dim ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels
        d_inner dff dim_ff feed_forward_size""",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size",
    1024: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
SIZES |= dict.fromkeys(DEPTHS.split(), LAYERS)
# Some models fail on their own default of None for these.
ALWAYS_SET = ("head_dim", "num_key_value_heads", "num_experts_per_tok")

HYBRID = ["linear_attention", "full_attention"] * 2
SLIDING = ["sliding_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
INDEXER = {"indexer_n_heads": 8, "indexer_kv_heads": 1, "indexer_head_dim": 16}
# The keys are the `model_type` of a config or of a sub-config.
# fmt: off
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 101, "num_hidden_layers": LAYERS},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10_000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96}},
    "deepseek_v4": {"partial_rotary_factor": 0.5, "o_groups": 2},
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "initializer_range": 1.0},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 24, "sliding_window": WINDOW, "per_layer_config": {}},
    "falcon": {"num_kv_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"layer_types": SLIDING, "num_kv_shared_layers": 2},
    "gemma4_text": {"global_head_dim": 32, "layer_types": SLIDING, "num_kv_shared_layers": 2},
    "gemma4_unified_text": {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "H_cycles": 2, "L_cycles": 1},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1,
        "loop_layer_index_end": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_period": 3},
    "kolibri1_1": {"layer_types": ["sliding_attention"] + ["indexed_attention"] * 3,
        "kv_source_layers": [0, 1, 1, 3], "index_layers": [1, 3], "index_num_heads": 2,
        "index_pool_size": 96, "index_compression": 4, "index_num_local_tokens": 16},
    "lfm2": {"full_attn_idxs": [1, 3], "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"num_layers": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {"index_block_size": 8, "index_topk_blocks": 5},
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "qwen4_exp_text": INDEXER | {"indexer_budget": WINDOW, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [32, 32], "hash_seed": 0},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4},
}
# fmt: on


def small_model(model_type: str) -> PreTrainedModel:
    """Return a small model of this architecture.

    Its weights are seeded, and large enough that a wrong position, mask or state is visible.
    """
    config = small_config(CONFIG_MAPPING[model_type]())
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(deepcopy(config), **options).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"{model_type} keeps {size:,} parameters: shrink it in OVERRIDES.")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, **options)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:  # A fixed table, such as sinusoidal positions.
                continue
            noise = 0.15 * torch.randn(parameter.shape)
            # Norms and decay rates are well conditioned only near their initial values.
            is_matrix = parameter.squeeze().ndim > 1 and "A_log" not in name and "norm" not in name
            parameter.copy_(noise if is_matrix else parameter + noise)
    return model.eval().requires_grad_(False)


def small_config(default: PreTrainedConfig) -> PreTrainedConfig:
    """Return a shrunken config. It is constructed anew, so that derived sizes follow."""
    values = vars(default)
    depth = next((values[name] for name in DEPTHS.split() if values.get(name)), 0)
    per_layer = {
        name: value
        for name, value in values.items()
        if isinstance(value, list | tuple) and len(value) == depth >= LAYERS
    }
    kept = layers_of_every_kind(per_layer)
    settings: dict[str, Any] = {}
    for field in fields(default):
        name = field.name
        value = values.get(default.attribute_map.get(name, name))
        if isinstance(value, PreTrainedConfig):
            settings[name] = small_config(value)
        elif name in SIZES and (value or name in ALWAYS_SET):
            settings[name] = 1 if value == 1 else SIZES[name]
        elif name in per_layer:
            settings[name] = [value[layer] for layer in kept]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = special_id(name, value)
        elif name == "is_decoder":
            settings[name] = True
    if "qk_rope_head_dim" in settings:
        # Latent attention expands its keys to every head, and rotates only a part of each.
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    return type(default)(**settings | deepcopy(OVERRIDES.get(default.model_type, {})))


def layers_of_every_kind(per_layer: dict[str, Any]) -> list[int]:
    """Return the layers to keep: the first of each kind, then the earliest of the others."""
    kinds = list(zip(*per_layer.values(), strict=True))
    return sorted(sorted(range(len(kinds)), key=lambda n: kinds[n] in kinds[:n])[:LAYERS])


def special_id(name: str, default: Any) -> int:
    """Return an id for a special token outside 20..255, which the tests use for ordinary text."""
    if "bos" in name or "eos" in name:
        return BOS if "bos" in name else EOS
    if default in range(20):
        return default
    return 0 if "pad" in name else 4 + sum(name.encode()) % 16
