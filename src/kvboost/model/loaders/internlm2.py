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
    "self_attn.[qkv]_proj": "attention.wqkv",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def as_llama(settings: Mapping[str, Any]) -> LlamaConfig:
    shared = {name: settings[name] for name in SETTINGS.split() if settings.get(name) is not None}
    return LlamaConfig(**shared, attention_bias=settings.get("bias", True))


def weight_of(name: str, config: Any, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the weight that a Llama calls `name`, or None if the checkpoint lacks it.

    In the fused matrix, each KV head has its query rows, then its key rows, then its value rows.
    """
    stored_name = name
    for pattern, replacement in NAMES.items():
        stored_name = re.sub(pattern, replacement, stored_name)
    if (x := tensors.get(stored_name)) is None or not (part := re.search(r"([qkv])_proj", name)):
        return x
    heads = torch.unflatten(x, 0, (config.num_key_value_heads, -1, config.head_dim))
    rows = {"q": slice(-2), "k": slice(-2, -1), "v": slice(-1, None)}[part[1]]
    return heads[:, rows].flatten(0, 2)
