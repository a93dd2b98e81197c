"""Writes a checkpoint as the GGUF file that llama.cpp reads, with no vocabulary."""

from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor


def can_write(config: Any) -> bool:
    """Plain Llama, which is all that the benchmark's models need."""
    extras = ("attention_bias", "mlp_bias", "sliding_window")
    return (
        config.model_type in ("llama", "mistral")
        and (config.hidden_act, config.rope_parameters["rope_type"]) == ("silu", "default")
        and not any(getattr(config, name, None) for name in extras)
    )


def write_gguf(model: Any, dtype: torch.dtype, path: Path) -> None:
    """Matrices in `dtype`, of 16 bits, and norms in float32."""
    config, width = model.config, model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    kinds = gguf.GGMLQuantizationType
    for name, parameter in model.named_parameters():
        weight, own_name = parameter.detach().cpu(), names.get_name(name, (".weight",))
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _pairs_adjacent(weight, width)
        if weight.ndim == 1:
            writer.add_tensor(own_name, weight.float().numpy())
        else:
            kind = kinds.BF16 if dtype == torch.bfloat16 else kinds.F16
            writer.add_tensor(own_name, weight.to(dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pairs_adjacent(weight: Tensor, width: int) -> Tensor:  # [heads * width, hidden]
    """llama.cpp rotates neighbours, where `transformers` pairs the two halves of a head."""
    return torch.unflatten(weight, 0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
