"""Loads InternLM2 as a Llama, from which it differs in its names and its fused QKV matrix."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

SETTINGS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads hidden_act max_position_embeddings rms_norm_eps rope_theta rope_scaling "
    "tie_word_embeddings bos_token_id eos_token_id pad_token_id"
)
NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def as_llama(settings: Mapping[str, Any]) -> LlamaConfig:
    shared = {name: settings[name] for name in SETTINGS.split() if settings.get(name) is not None}
    return LlamaConfig(**shared, attention_bias=settings.get("bias", True))


def renamed(config: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights as a Llama has them.

    In the fused matrix, each KV head has its query rows, then its key rows, then its value rows.
    """
    weights = {}
    for name, x in tensors.items():
        for ours, theirs in NAMES.items():
            name = re.sub(rf"\b{theirs}\b", ours, name)
        if "attention.wqkv" not in name:
            weights[name] = x
            continue
        heads = torch.unflatten(x, 0, (config.num_key_value_heads, -1, config.head_dim))
        for part, rows in {"q": slice(-2), "k": slice(-2, -1), "v": slice(-1, None)}.items():
            key = name.replace("attention.wqkv", f"self_attn.{part}_proj")
            weights[key] = heads[:, rows].flatten(0, 2)
    return weights
