"""Converts GGUF metadata to a `transformers` config, interpreting it as llama.cpp does."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from kvboost.errors import ModelError
from kvboost.model.loaders.gguf_layer_config import CONFIG_READERS

# The architectures whose layers are all alike, and the `model_type` of each.
FAMILIES = {
    x: x for x in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "smollm3", "granite", "olmo2")
}
FAMILIES |= {"gemma3": "gemma3_text", "mistral3": "ministral3", "gpt-oss": "gpt_oss"}
FAMILIES |= {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe"}
NAMES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# A file may give these once for each layer, as Granite 4's do.
PER_LAYER = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
# The 27B models scale their queries differently, which the file does not record.
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
# In these families, every Nth layer has full attention, unless the file gives another pattern.
WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}
GEMMA2_WINDOW = 4096  # which its first files do not record
YARN_NAMES = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}


def is_read_directly(family: str) -> bool:
    """Return whether KVBoost reads an architecture itself, and keeps its weights packed."""
    return family in FAMILIES or family in CONFIG_READERS


def architecture_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata under the architecture's prefix, with that prefix removed."""
    prefix = metadata["general.architecture"] + "."
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}


def check_metadata(metadata: Mapping[str, Any], source: str) -> None:
    """Raise `ModelError` for a file whose tensors look like a plain causal model's, but are not."""
    if not architecture_settings(metadata).get("attention.causal", True):
        raise ModelError(f"{source} attends in both directions, so no part of its KV is final")
    if "prism.hadamard.version" in metadata:
        raise ModelError(
            f"{source} needs a Hadamard transform of its activations at run time, which is not "
            "supported; use a file that was quantized without one"
        )


def config_of(metadata: Mapping[str, Any], shapes: Mapping[str, Any], read_tensor: Any) -> Any:
    """Return the config for a file's metadata and tensor shapes. `read_tensor` takes a name."""
    family, gguf = metadata["general.architecture"], architecture_settings(metadata)
    if missing := [key for key in NAMES if key not in gguf]:
        raise ModelError(f"the GGUF file's metadata lacks {family}.{missing[0]}")
    if "token_embd.weight" not in shapes:
        raise ModelError("the GGUF file lacks weights, such as token_embd.weight")
    gguf["block_count"] -= gguf.get("nextn_predict_layers", 0)  # for multi-token prediction
    for key in () if family in CONFIG_READERS else PER_LAYER:
        if isinstance(sizes := gguf.get(key), list):
            if len(set(sizes)) != 1:
                raise ModelError(f"a {family} model whose layers differ in {key} is not supported")
            gguf[key] = sizes[0]
    settings = {name: gguf[key] for key, name in NAMES.items()}
    default_head_dim = settings["hidden_size"] // settings["num_attention_heads"]
    head_dim = gguf.get("attention.key_length", default_head_dim)
    rotary = _rope_parameters(gguf, shapes, read_tensor)
    settings |= {
        "vocab_size": shapes["token_embd.weight"][0],
        "head_dim": head_dim,
        "num_key_value_heads": gguf.get("attention.head_count_kv", gguf["attention.head_count"]),
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": rotary,
        "pad_token_id": None,
    }
    settings |= {
        f"{x}_token_id": metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos")
    }
    if family in CONFIG_READERS:
        try:
            model_type, own = CONFIG_READERS[family](gguf, shapes, rotary)
        except KeyError as key:
            raise ModelError(f"the {family} GGUF file lacks {key}") from None
        except ModelError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(
                f"the {family} GGUF file's layers are not understood: {error}"
            ) from None
        return AutoConfig.for_model(model_type, **settings | own)
    if (rotary_dim := gguf.get("rope.dimension_count", head_dim)) != head_dim:
        if family != "phi3":
            raise ModelError(f"a {family} model that rotates part of each head is not supported")
        rotary["partial_rotary_factor"] = rotary_dim / head_dim
    if family == "phi3":
        original_length = rotary.get("original_max_position_embeddings", gguf["context_length"])
        settings["original_max_position_embeddings"] = original_length
        settings["sliding_window"] = gguf.get("attention.sliding_window") or None
    if family in GEMMA_27B_LAYERS:
        is_27b = gguf["block_count"] == GEMMA_27B_LAYERS[family]
        settings["query_pre_attn_scalar"] = default_head_dim if is_27b else head_dim
        settings |= {
            k: gguf[k] for k in ("attn_logit_softcapping", "final_logit_softcapping") if k in gguf
        }
    if family in WINDOW_PERIODS:
        settings |= _window_settings(family, gguf, rotary["rope_theta"])
    if family == "gemma3":
        local = {"rope_type": "default", "rope_theta": gguf.get("rope.freq_base_swa", 10_000.0)}
        settings["rope_parameters"] = {"full_attention": rotary, "sliding_attention": local}
    if family == "granite":
        settings |= _granite_settings(gguf, head_dim)
    if family == "olmo2" and gguf.get("attention.sliding_window"):
        raise ModelError("an OLMo 3 GGUF file is not supported; use a safetensors checkpoint")
    if family == "mistral3":
        rotary["llama_4_scaling_beta"] = gguf.get("attention.temperature_scale", 0.0)
        rotary.setdefault("original_max_position_embeddings", gguf["context_length"])
    if family == "gpt-oss" and rotary["rope_type"] == "yarn":
        rotary.setdefault("truncate", False)  # as it was trained, which early files do not record
    settings |= _mlp_settings(family, gguf, shapes)
    is_mixtral = family == "llama" and gguf.get("expert_count")
    return AutoConfig.for_model("mixtral" if is_mixtral else FAMILIES[family], **settings)


def _window_settings(family: str, gguf: Mapping[str, Any], rope_theta: float) -> dict[str, Any]:
    """Return the sliding window, and which layers have it."""
    layers = range(gguf["block_count"])
    window = gguf.get("attention.sliding_window", GEMMA2_WINDOW if family == "gemma2" else 0)
    if not window:
        return {"layer_types": ["full_attention" for _ in layers]}
    if family != "gemma3" and gguf.get("rope.freq_base_swa", rope_theta) != rope_theta:
        raise ModelError(f"a {family} GGUF file whose layers differ in RoPE base is not supported")
    slides = gguf.get("attention.sliding_window_pattern", WINDOW_PERIODS[family])
    if isinstance(period := slides, int):  # with a period of 0, every layer slides
        slides = [not period or (number + 1) % period != 0 for number in layers]
    kinds = ["sliding_attention" if slides[number] else "full_attention" for number in layers]
    return {"sliding_window": window, "layer_types": kinds}


def _mlp_settings(
    family: str, gguf: Mapping[str, Any], shapes: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the sizes of the MLPs. Those of experts come from tensors, as files may omit them."""
    if not gguf.get("expert_count"):
        return {"intermediate_size": gguf["feed_forward_length"]}
    if "blk.0.ffn_up_exps.weight" not in shapes or family == "granite":
        raise ModelError(
            f"the experts of this {family} GGUF file are in a layout that is not supported; "
            "convert the model again with a recent llama.cpp"
        )
    experts, size, _ = shapes["blk.0.ffn_up_exps.weight"]
    settings = {"num_experts_per_tok": gguf["expert_used_count"]}
    if not family.startswith("qwen"):
        return settings | {"num_local_experts": experts, "intermediate_size": size}
    if family == "qwen2moe":
        settings["shared_expert_intermediate_size"] = shapes["blk.0.ffn_up_shexp.weight"][0]
    settings["norm_topk_prob"] = family == "qwen3moe"
    return settings | {"num_experts": experts, "moe_intermediate_size": size}


def _granite_settings(gguf: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    if not gguf.get("rope.scaling.finetuned", True):  # which is how Granite's files turn RoPE off
        raise ModelError("a granite GGUF file without RoPE is not supported")
    return {
        "logits_scaling": gguf["logit_scale"],
        "residual_multiplier": gguf.get("residual_scale") or 1.0,
        "embedding_multiplier": gguf.get("embedding_scale") or 1.0,
        "attention_multiplier": gguf.get("attention.scale") or head_dim**-0.5,
    }


def _rope_parameters(
    gguf: Mapping[str, Any], shapes: Mapping[str, Any], read_tensor: Any
) -> dict[str, Any]:
    kind, factor = gguf.get("rope.scaling.type", "linear"), gguf.get("rope.scaling.factor")
    factor = factor or gguf.get("rope.scale_linear")
    plain = {"rope_type": "default", "rope_theta": gguf.get("rope.freq_base", 10_000.0)}
    original_length = gguf.get("rope.scaling.original_context_length", gguf["context_length"])
    scaled = plain | {"original_max_position_embeddings": original_length}
    if "rope.dimension_count_swa" in gguf and "rope_freqs.weight" in shapes:
        # Gemma 4 rotates only some pairs. Its files divide the others' frequencies by 1e30.
        share = float((read_tensor("rope_freqs.weight") == 1).float().mean())
        return plain | {"rope_type": "proportional", "partial_rotary_factor": share}
    if "rope_factors_long.weight" in shapes:
        factors = {
            f"{x}_factor": read_tensor(f"rope_factors_{x}.weight").tolist()
            for x in ("long", "short")
        }
        attention_factor = gguf.get("rope.scaling.attn_factor", 1.0)
        factor = gguf["context_length"] / original_length
        return (
            scaled
            | factors
            | {"rope_type": "longrope", "attention_factor": attention_factor, "factor": factor}
        )
    # Without a factor, llama.cpp still multiplies cos and sin by `attn_factor`.
    if (kind == "none" or not factor) and gguf.get("rope.scaling.attn_factor", 1) == 1:
        return plain
    known = {
        f"rope.scaling.{x}" for x in ("type", "factor", "original_context_length", "finetuned")
    }
    unknown = {key for key in gguf if key.startswith("rope.scaling.")} - known - YARN_NAMES.keys()
    if unknown or kind not in ("linear", "yarn"):
        raise ModelError(f"the file's RoPE scaling ({min(unknown, default=kind)}) is not supported")
    scaled |= {name: gguf[key] for key, name in YARN_NAMES.items() if key in gguf}
    if scaled.get("mscale_all_dim"):
        scaled["mscale"] = 1.0
    return (scaled if kind == "yarn" else plain) | {"rope_type": kind, "factor": factor}
