"""Tiny checkpoints that are the same bytes everywhere, and the KV that a release stored for them.

With the release on PYTHONPATH, `python -m tests.release.stored_kv` writes that KV to `STORED`.
"""

import json
import os
from hashlib import shake_128
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import GptOssConfig, GptOssForCausalLM

from kvboost import KVBoost
from tests.models import BOS, EOS, VOCABULARY, byte_tokenizer

STORED = Path(__file__).with_name("stored_kv")
CASES = [  # a checkpoint, and kernels that every machine has
    *((kind, "portable") for kind in ("16-bit", "AWQ", "BF16", "Q8_0", "Q4_K_M")),
    ("MXFP4", "portable"),
    ("qwen3moe", "portable"),
    ("Q4_K_M", "pytorch"),  # here the release kept KV in float16
]
PROMPT = list(range(40, 64))
WIDTH, HEAD_DIM, LAYERS = 256, 32, 2
EXPERT_WIDTH = 768  # the only one with which the release loaded a qwen3moe file
MATRICES = {  # each with its name in a GGUF file, its outputs, and its type in the Q4_K_M file
    "self_attn.q_proj": ("attn_q", WIDTH, "Q4_K"),
    "self_attn.k_proj": ("attn_k", HEAD_DIM, "Q5_0"),
    "self_attn.v_proj": ("attn_v", HEAD_DIM, "Q8_0"),
    "self_attn.o_proj": ("attn_output", WIDTH, "Q4_K"),
    "mlp.gate_proj": ("ffn_gate", WIDTH, "Q4_K"),
    "mlp.up_proj": ("ffn_up", WIDTH, "Q4_K"),
    "mlp.down_proj": ("ffn_down", WIDTH, "Q6_K"),
}
SCALES = {  # where a block has its float16 scales, and values that keep the weights small
    "Q8_0": (slice(0, 2), [2**-10]),
    "Q5_0": (slice(0, 2), [2**-7]),
    "Q4_K": (slice(0, 4), [2**-12, 7.5 * 2**-12]),
    "Q6_K": (slice(-2, None), [2**-14]),
}


def write_checkpoint(kind, folder):
    """Write a tiny model into `folder`, and return the name by which it loads."""
    if kind == "MXFP4":
        return _write_gpt_oss(folder)
    if kind in ("16-bit", "AWQ"):
        return _write_folder(folder, kind == "AWQ")
    return _write_gguf(folder / "model.gguf", kind)


def _noise(seed, *shape):
    data = shake_128(seed.encode()).digest(prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape).copy()


def _floats(seed, *shape):  # exact in bfloat16 and in float16
    return (torch.from_numpy(_noise(seed, *shape)) - 128.0) / 1024


def _write_folder(folder, is_awq):
    tensors = {"model.embed_tokens.weight": _floats("embedding", VOCABULARY, WIDTH)}
    tensors["model.norm.weight"] = torch.ones(WIDTH)
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = torch.ones(WIDTH)
        for matrix, (_, outputs, _) in MATRICES.items():
            name, groups = f"{layer}.{matrix}", WIDTH // 128
            if not is_awq:
                tensors[f"{name}.weight"] = _floats(name, outputs, WIDTH)
                continue
            words = torch.from_numpy(_noise(name, WIDTH, outputs // 2)).view(torch.int32)
            tensors[f"{name}.qweight"] = words
            tensors[f"{name}.qzeros"] = torch.full_like(words[:groups], 0x78787878)
            tensors[f"{name}.scales"] = torch.full((groups, outputs), 2**-6)
    dtype = torch.float16 if is_awq else torch.bfloat16
    tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
    config = {
        "model_type": "llama",
        "dtype": str(dtype).removeprefix("torch."),
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": WIDTH // HEAD_DIM,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    if is_awq:
        settings = {"bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
        config["quantization_config"] = {"quant_method": "awq"} | settings
    return _save(folder, config, tensors)


def _write_gpt_oss(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": HEAD_DIM}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": LAYERS}
    config = sizes | heads | {"vocab_size": VOCABULARY, "dtype": "bfloat16"}
    config |= {"num_local_experts": 2, "num_experts_per_tok": 2}
    tensors = {}
    for name, x in GptOssForCausalLM(GptOssConfig(**config)).named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            blocks = torch.from_numpy(_noise(name, len(x), x.shape[2], x.shape[1] // 32, 16))
            tensors[f"{name}_blocks"] = blocks
            tensors[f"{name}_scales"] = torch.full_like(blocks[..., 0], 127 - 5)
        else:
            tensors[name] = (_floats(name, *x.shape) + ("norm" in name)).bfloat16()
    config |= {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    return _save(folder, config, tensors)


def _save(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    return folder


def _write_gguf(path, kind):
    is_mixture = kind == "qwen3moe"
    writer = gguf.GGUFWriter(path, kind if is_mixture else "llama")
    if is_mixture:
        writer.add_key_length(HEAD_DIM)
        writer.add_expert_count(2)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_context_length(1024)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(WIDTH // HEAD_DIM)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(50_000.0)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(byte_tokenizer([("a", "b")]).convert_ids_to_tokens(range(VOCABULARY)))
    writer.add_token_types([1] * BOS + [3, 3])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)

    def add_matrix(name, mixed_type, *rows, inputs=WIDTH):
        quant_type = gguf.GGMLQuantizationType[kind if kind in ("BF16", "Q8_0") else mixed_type]
        if kind == "BF16":
            data = _floats(name, *rows, inputs).bfloat16().view(torch.uint8).numpy()
        else:
            weights, size = gguf.GGML_QUANT_SIZES[quant_type]
            data = _noise(name, *rows, inputs // weights, size)
            where, scales = SCALES[quant_type.name]
            data[..., where] = np.array(scales, "<f2").view(np.uint8)
        writer.add_tensor(f"{name}.weight", data.reshape(*rows, -1), raw_dtype=quant_type)

    add_matrix("token_embd", "Q6_K", VOCABULARY)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    if not is_mixture:
        writer.add_tensor("rope_freqs.weight", np.repeat(np.float32([1, 8]), HEAD_DIM // 4))
    for layer in (f"blk.{n}" for n in range(LAYERS)):
        for norm in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"{layer}.{norm}.weight", np.ones(WIDTH, np.float32))
        for name, outputs, mixed_type in MATRICES.values():
            if not is_mixture or name.startswith("attn"):
                add_matrix(f"{layer}.{name}", mixed_type, outputs)
            elif name == "ffn_down":
                add_matrix(f"{layer}.{name}_exps", mixed_type, 2, WIDTH, inputs=EXPERT_WIDTH)
            else:
                add_matrix(f"{layer}.{name}_exps", mixed_type, 2, EXPERT_WIDTH)
        if is_mixture:
            writer.add_tensor(f"{layer}.ffn_gate_inp.weight", _floats(layer, 2, WIDTH).numpy())
            for norm in ("attn_q_norm", "attn_k_norm"):
                writer.add_tensor(f"{layer}.{norm}.weight", np.ones(HEAD_DIM, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


if __name__ == "__main__":
    for kind, os.environ["KVBOOST_KERNELS"] in CASES:
        with TemporaryDirectory() as folder:
            name = write_checkpoint(kind, Path(folder))
            with KVBoost.from_pretrained(name, device="cpu", disk_cache_dir=STORED) as engine:
                engine.warm(PROMPT)
    (STORED / "kvboost-v1/lock").unlink(missing_ok=True)
