"""A GGUF file's settings as a `transformers` config, with the meaning that llama.cpp gives them."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from kvboost.errors import ModelError

FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3")}
FAMILIES["gemma3"] = "gemma3_text"
NAMES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # the file does not say that they scale otherwise


def own_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    prefix = metadata["general.architecture"] + "."
    return {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}


def config_of(metadata: Mapping[str, Any], shapes: Mapping[str, Any], small: Any) -> Any:
    """`small` reads a tensor by its name."""
    family, own = metadata["general.architecture"], own_settings(metadata)
    settings = {name: own[key] for key, name in NAMES.items()}
    even_share = settings["hidden_size"] // settings["num_attention_heads"]
    width, rotary = own.get("attention.key_length", even_share), _rotary(own, shapes, small)
    settings |= {
        "vocab_size": shapes["token_embd.weight"][0],
        "head_dim": width,
        "num_key_value_heads": own.get("attention.head_count_kv", own["attention.head_count"]),
        "tie_word_embeddings": "output.weight" not in shapes,
        "rope_parameters": rotary,
        "pad_token_id": None,
    }
    settings |= {
        f"{x}_token_id": metadata.get(f"tokenizer.ggml.{x}_token_id") for x in ("bos", "eos")
    }
    if (turned := own.get("rope.dimension_count", width)) != width:
        if family != "phi3":
            raise ModelError(f"a {family} model that rotates part of each head is not supported")
        rotary["partial_rotary_factor"] = turned / width
    if family == "phi3":
        first = rotary.get("original_max_position_embeddings", own["context_length"])
        settings["original_max_position_embeddings"] = first
        settings["sliding_window"] = own.get("attention.sliding_window") or None
    if family in GEMMA_27B_LAYERS:
        is_27b = own["block_count"] == GEMMA_27B_LAYERS[family]
        settings["query_pre_attn_scalar"] = even_share if is_27b else width
        settings["sliding_window"] = own["attention.sliding_window"]
        settings |= {
            k: own[k] for k in ("attn_logit_softcapping", "final_logit_softcapping") if k in own
        }
    if family == "gemma3":
        near = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
        settings["rope_parameters"] = {"full_attention": rotary, "sliding_attention": near}
    return AutoConfig.for_model(FAMILIES[family], **settings)


def _rotary(own: Mapping[str, Any], shapes: Mapping[str, Any], small: Any) -> dict[str, Any]:
    kind, factor = own.get("rope.scaling.type", "linear"), own.get("rope.scaling.factor")
    factor = factor or own.get("rope.scale_linear")
    plain = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10_000.0)}
    first = own.get("rope.scaling.original_context_length", own["context_length"])
    scaled = plain | {"original_max_position_embeddings": first}
    if "rope_factors_long.weight" in shapes:
        sets = {
            f"{x}_factor": small(f"rope_factors_{x}.weight").tolist() for x in ("long", "short")
        }
        strength = own.get("rope.scaling.attn_factor", 1.0)
        factor = own["context_length"] / first
        return (
            scaled
            | sets
            | {"rope_type": "longrope", "attention_factor": strength, "factor": factor}
        )
    if kind == "none" or not factor:
        return plain
    known = {
        f"rope.scaling.{x}" for x in ("type", "factor", "original_context_length", "finetuned")
    }
    unknown = {key for key in own if key.startswith("rope.scaling.")} - known
    if unknown or kind not in ("linear", "yarn"):
        raise ModelError(
            f"the file's rotary scaling ({min(unknown, default=kind)}) is not supported"
        )
    return (scaled if kind == "yarn" else plain) | {"rope_type": kind, "factor": factor}
