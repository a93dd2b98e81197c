"""Writes a model and its tokenizer as llama.cpp's converter would, and runs llama.cpp on them."""

import ctypes
import json
from importlib.util import find_spec

import gguf
import numpy as np
import torch

from tests.tools import needs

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
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
}
ROTARY = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
ARCHITECTURES = {"gemma3_text": "gemma3", "mixtral": "llama", "ministral3": "mistral3"}
ARCHITECTURES |= {"qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


def write_gguf(model, tokenizer, path, kind="Q8_0", pre="default", tensors_per_part=0):
    """Return the path of the file, or that of its first part."""
    config, kind = model.config, gguf.GGMLQuantizationType[kind]
    family = ARCHITECTURES.get(config.model_type, config.model_type)
    head_dim = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, family, split_max_tensors=tensors_per_part)
    for key, name in SIZES.items():
        if value := getattr(config, name, None):
            (writer.add_uint32 if isinstance(value, int) else writer.add_float32)(
                f"{family}.{key}", value
            )
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    _add_rotary(writer, model, head_dim)
    add_tokenizer(writer, tokenizer, pre)

    kinds = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[family], config.num_hidden_layers)
    for name, x in _tensors_of(model):
        gguf_name = names.get_name(name, (".weight", ".bias"))
        is_permuted = family in ("llama", "smollm3", "granite", "mistral3")
        if is_permuted and name.endswith(("q_proj.weight", "k_proj.weight")):
            x = torch.unflatten(x, 0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if gguf_name == "blk.0.ffn_up_exps.weight":
            writer.add_expert_count(len(x))
            writer.add_expert_feed_forward_length(x.shape[1])
        if x.ndim == 1 or name.endswith("bias") or "ffn_gate_inp" in gguf_name:
            writer.add_tensor(gguf_name, (x.squeeze() + family.startswith("gemma")).numpy())
        else:
            writer.add_tensor(gguf_name, gguf.quantize(x.numpy(), kind), raw_dtype=kind)
    finish(writer)
    return writer.format_shard_names(path)[0]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite(path, settings=(), fuse_qkv=False):
    """Return a copy of a float32 file with other settings. None removes one.

    The keys lack the architecture's prefix, unless they start with a dot.
    """
    reader, target = gguf.GGUFReader(path), path.with_name(f"other-{path.name}")
    family = reader.fields["general.architecture"].contents()
    settings = {k[1:] if k[0] == "." else f"{family}.{k}": x for k, x in dict(settings).items()}
    writer = gguf.GGUFWriter(target, family)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and key not in settings:
            writer.add_key_value(key, field.contents(), *field.types)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in settings.items():
        if value is not None:
            (adders | {bool: writer.add_bool})[type(value)](key, value)
    tensors = {x.name: x.data for x in reader.tensors}
    for name in [x for x in tensors if ".attn_v." in x and fuse_qkv]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{x}")) for x in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)
    for name, x in tensors.items():
        writer.add_tensor(name, x)
    finish(writer)
    return target


def quantize(path, mix, **options):
    """Return a copy of a file that llama.cpp has quantized to a mix of types, such as Q4_K_M."""
    llama_cpp, target = _llama_cpp(), path.with_name(f"{path.stem}-{mix}.gguf")
    settings = llama_cpp.llama_model_quantize_default_params()
    options |= {"nthread": 1, "ftype": getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{mix}")}
    for name, value in options.items():
        setattr(settings, name, value)
    assert not llama_cpp.llama_model_quantize(bytes(path), bytes(target), ctypes.byref(settings))
    return target


def open_in_llama_cpp(path, **options):
    return _llama_cpp().Llama(str(path), verbose=False, n_threads=1, n_threads_batch=1, **options)


def llama_cpp_logits(path, ids):
    peer = open_in_llama_cpp(path, n_ctx=256, logits_all=True, yarn_beta_fast=-1.0)  # the file's
    peer.eval(ids)
    return torch.tensor(peer.scores[: len(ids)])


def llama_cpp_end_tokens(path):
    peer, is_end = open_in_llama_cpp(path, vocab_only=True), _llama_cpp().llama_vocab_is_eog
    return {token for token in range(peer.n_vocab()) if is_end(peer._model.vocab, token)}


def _llama_cpp():
    needs("llama-cpp-python", find_spec("llama_cpp"))
    import llama_cpp

    return llama_cpp


def _tensors_of(model):
    """Yield the parameters, with each expert's gate and up projection apart."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, parameter in model.named_parameters():
        x = parameter.detach().float()
        if ".experts." not in name:
            yield name.replace("sinks", "sinks.weight"), x
            continue
        name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        x = x.mT if is_gpt_oss and x.ndim == 3 else x
        if "gate_up" not in name:
            yield name, x.contiguous()
            continue
        gate, up = (x[:, ::2], x[:, 1::2]) if is_gpt_oss else x.chunk(2, 1)
        yield name.replace("gate_up", "gate"), gate.contiguous()
        yield name.replace("gate_up", "up"), up.contiguous()


def _add_rotary(writer, model, head_dim):
    config, rotary = model.config, model.config.rope_parameters
    rotary = rotary.get("full_attention", rotary)
    kind = rotary["rope_type"]
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rotary.get("partial_rotary_factor", 1)))
    for key, name in ROTARY.items():
        if name in rotary:
            writer.add_float32(f"{writer.arch}.{key}", rotary[name])
    if rotary.get("truncate"):
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", True)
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


def add_tokenizer(writer, tokenizer, pre):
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
