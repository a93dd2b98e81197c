"""Writes a checkpoint as a GGUF file for llama.cpp, without a vocabulary."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor


def can_write(config: Any) -> bool:
    """Return whether `config` is a plain Llama, which is all that the benchmark needs."""
    extras = ("attention_bias", "mlp_bias", "sliding_window")
    return (
        config.model_type in ("llama", "mistral")
        and (config.hidden_act, config.rope_parameters["rope_type"]) == ("silu", "default")
        and not any(getattr(config, name, None) for name in extras)
    )


def write_gguf(model: Any, dtype: torch.dtype, path: Path) -> None:
    """Write `model` to `path`, with matrices in the 16-bit `dtype` and norms in float32."""
    config, head_dim = model.config, model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = gguf.GGMLQuantizationType
    for name, parameter in model.named_parameters():
        weight, gguf_name = parameter.detach().cpu(), names.get_name(name, (".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_rope_pairs(weight, head_dim)
        if weight.ndim == 1:
            writer.add_tensor(gguf_name, weight.float().numpy())
        else:
            kind = kinds.BF16 if dtype == torch.bfloat16 else kinds.F16
            writer.add_tensor(gguf_name, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _interleave_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """Reorder a `[heads * head_dim, hidden]` projection for llama.cpp's interleaved RoPE.

    llama.cpp rotates adjacent channels, whereas `transformers` pairs the two halves of a head.
    """
    return torch.unflatten(weight, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
