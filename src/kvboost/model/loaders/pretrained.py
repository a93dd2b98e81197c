"""Loads a model, its config and its tokenizer from a folder, a GGUF file or the hub."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils.quantization_config import Mxfp4Config

from kvboost.errors import ModelError, explained
from kvboost.model.loaders import awq, internlm2
from kvboost.model.loaders.assemble import assemble
from kvboost.model.loaders.checkpoint import mapped_tensors
from kvboost.model.loaders.gguf import GgufFile
from kvboost.model.loaders.gguf_paths import gguf_path, suggesting_gguf
from kvboost.model.support import check_config
from kvboost.options import Options

Name = str | os.PathLike[str]


def load_pretrained(name: Name, options: Options) -> tuple[Any, Any]:
    """Return the model, on the CPU, and its tokenizer."""
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model is named by a string or a path, not by {type(name).__name__}")
    if path := gguf_path(name, options):
        tokenizer = (file := GgufFile(path)).tokenizer()
        return file.model(tokenizer), tokenizer
    tokenizer = load_tokenizer(name, options)  # first, because a missing tokenizer fails fast
    with suggesting_gguf(name, options):
        return load_model(name, options), tokenizer


def load_model(name: Name, options: Options) -> Any:
    if gguf_path(name, options):  # a GGUF model needs its tokenizer for the EOS tokens
        return load_pretrained(name, options)[0]
    config, family = load_config(name, options)
    quantization = vars(config).pop("quantization_config", None) or {}
    method = quantization.get("quant_method")
    with explained(f"the weights of {name} do not load"):
        if family != "internlm2" and method != "awq":
            return _load_with_transformers(name, method, options)
        tensors = mapped_tensors(os.fspath(name), _hub_options(options))
        if method:
            awq.check_settings(quantization)
            model = assemble(config, partial(awq.weight_of, tensors=tensors), str(name))
        else:
            read = partial(internlm2.weight_of, config=config, tensors=tensors)
            model = assemble(config, read, str(name))
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name, **_hub_options(options))
    return model


def kv_bytes_per_token(name: str, options: Options) -> int:
    """Return the size of one token's 16-bit KV, from the config alone."""
    path = gguf_path(name, options)
    with explained(f"the size of the KV of {name} is not in its configuration"):
        config = GgufFile(path).config() if path else load_config(name, options)[0]
        config = config.get_text_config(decoder=True)
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return int(config.num_hidden_layers * 2 * kv_heads * head_dim * 2)


def load_tokenizer(name: Name, options: Options) -> Any:
    if path := gguf_path(name, options):
        return GgufFile(path).tokenizer()
    with suggesting_gguf(name, options), explained(f"the tokenizer of {name} does not load"):
        config = load_config(name, options)[0]
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, **_load_options(options))
        if not tokenizer.encode("a", add_special_tokens=False):
            raise ModelError(f"{name} has no tokenizer files")
    return tokenizer


def load_config(name: Name, options: Options) -> tuple[Any, str | None]:
    """Return the model's config, and the `model_type` that the checkpoint names."""
    with explained(f"{name} is neither a model's folder nor a model that the hub gives"):
        settings = PreTrainedConfig.get_config_dict(name, **_hub_options(options))[0]
        if (family := settings.get("model_type")) == "internlm2":
            if settings.get("quantization_config"):
                raise ModelError("a quantized InternLM2 is not supported; use the 16-bit one")
            return internlm2.as_llama(settings), family
        config = AutoConfig.from_pretrained(name, **_load_options(options))
    check_config(config)
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "auto_map" not in settings:
        raise ModelError(f"a {family} model is not a causal language model")
    return config, family


def _load_with_transformers(name: Name, method: str | None, options: Options) -> Any:
    """Load a checkpoint with `AutoModelForCausalLM`.

    Under a `weight_budget` the dtype is not converted here, because that would bring all weights
    into memory.
    """
    dtype = "auto" if options.weight_budget else options.dtype or "auto"
    if method not in (None, "mxfp4"):
        raise ModelError(f"{method} checkpoints are not supported; use a 16-bit, AWQ or GGUF one")
    dequantize = {"quantization_config": Mxfp4Config(dequantize=True)} if method else {}
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True, **dequantize, **_load_options(options)
    )
    model, report = loaded
    if report["missing_keys"]:  # `transformers` would initialize them randomly
        raise ModelError(f"{name} lacks weights, such as {min(report['missing_keys'])}")
    return model


def _hub_options(options: Options) -> dict[str, Any]:
    return {"revision": options.revision or "main", "token": options.token}


def _load_options(options: Options) -> dict[str, Any]:
    return _hub_options(options) | {"trust_remote_code": options.trust_remote_code}
