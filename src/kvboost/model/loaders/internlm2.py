"""InternLM2 is a Llama under other names, with queries, keys and values in one matrix."""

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
    own = {name: settings[name] for name in SETTINGS.split() if settings.get(name) is not None}
    return LlamaConfig(**own, attention_bias=settings.get("bias", True))


def weight_of(name: str, config: Any, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """By its name in a Llama. Each KV head's rows are its queries, its key and its value."""
    own = name
    for pattern, replacement in NAMES.items():
        own = re.sub(pattern, replacement, own)
    if (x := tensors.get(own)) is None or not (part := re.search(r"([qkv])_proj", name)):
        return x
    heads = torch.unflatten(x, 0, (config.num_key_value_heads, -1, config.head_dim))
    rows = {"q": slice(-2), "k": slice(-2, -1), "v": slice(-1, None)}[part[1]]
    return heads[:, rows].flatten(0, 2)
