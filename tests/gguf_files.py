"""Writes a model and its tokenizer as llama.cpp's converter would."""

import json

import gguf
import torch

SIZES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}


def write_gguf(model, tokenizer, path, kind="Q8_0", pre="default"):
    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    family, head_dim = (
        config.model_type.removesuffix("_text"),
        model.model.layers[0].self_attn.head_dim,
    )
    writer = gguf.GGUFWriter(path, family)
    for key, name in SIZES.items():
        if value := getattr(config, name, None):
            (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(
                f"{family}.{key}", value
            )
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    _add_rotary(writer, model, head_dim)
    _add_tokenizer(writer, tokenizer, pre)

    kinds = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[family], config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        x, gguf_name = parameter.detach().float(), names.get_name(name, (".weight", ".bias"))
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            x = torch.unflatten(x, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if x.ndim == 1:
            writer.add_tensor(gguf_name, (x + family.startswith("gemma")).numpy())
        else:
            writer.add_tensor(gguf_name, gguf.quantize(x.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_rotary(writer, model, head_dim):
    config, rotary = model.config, model.config.rope_parameters
    rotary = rotary.get("full_attention", rotary)
    kind = rotary["rope_type"]
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rotary.get("partial_rotary_factor", 1)))
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rotary["factor"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rotary["original_max_position_embeddings"])
    if kind == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for each in ("long", "short"):
            factors = torch.tensor(rotary[f"{each}_factor"]).numpy()
            writer.add_tensor(f"rope_factors_{each}.weight", factors)
    if kind == "llama3":
        plain = model.model.rotary_emb.compute_default_rope_parameters(config)[0]
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())


def _add_tokenizer(writer, tokenizer, pre):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types(
        [3 if n in tokenizer.added_tokens_decoder else 1 for n in range(len(tokens))]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
