"""Loads a model, its config and its tokenizer from a folder, a GGUF file or the hub."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvboost.errors import ModelError, explained
from kvboost.model.compat import layer_config
from kvboost.model.loaders import awq, internlm2
from kvboost.model.loaders.assemble import Weight, empty_model, fill, missing_weight, wrong_shape
from kvboost.model.loaders.checkpoint import Checkpoint, Name, check_plain_json
from kvboost.model.loaders.gguf import GgufFile
from kvboost.model.loaders.gguf_paths import gguf_path, suggesting_gguf
from kvboost.model.loaders.lock import LOADING
from kvboost.model.loaders.quantization import pop_settings, with_quantized_layers
from kvboost.model.loaders.renaming import renamed
from kvboost.model.loaders.tokenizer import add_end_tokens, read_tokenizer
from kvboost.model.loaders.unused import check_unused
from kvboost.model.loaders.weight_files import mapped_tensors, not_a_model
from kvboost.model.support import check_config
from kvboost.options import Options

AUTO_CLASS = "AutoModelForCausalLM"


def load_pretrained(name: Name, options: Options) -> tuple[Any, Any]:
    """Return the model, on the CPU, and its tokenizer."""
    if not isinstance(name, str | os.PathLike):
        raise ModelError(f"a model is named by a string or a path, not by {type(name).__name__}")
    with LOADING:
        if path := gguf_path(name, options):
            tokenizer = (file := GgufFile(path)).tokenizer()
            return file.model(tokenizer), tokenizer
        with suggesting_gguf(name, options):
            config = _read_config(checkpoint := Checkpoint(name, options))
            tokenizer = read_tokenizer(checkpoint, config)  # first, because it fails fast
            model = _read_model(checkpoint, config)
    add_end_tokens(model.generation_config, tokenizer, model.get_input_embeddings().num_embeddings)
    return model, tokenizer


def load_model(name: Name, options: Options) -> Any:
    if gguf_path(name, options):  # a GGUF model needs its tokenizer for the EOS tokens
        return load_pretrained(name, options)[0]
    with LOADING:
        return _read_model(checkpoint := Checkpoint(name, options), _read_config(checkpoint))


def load_tokenizer(name: Name, options: Options) -> Any:
    with LOADING:
        if path := gguf_path(name, options):
            return GgufFile(path).tokenizer()
        with suggesting_gguf(name, options):
            return read_tokenizer(checkpoint := Checkpoint(name, options), _read_config(checkpoint))


def load_config(name: Name, options: Options) -> Any:
    return _read_config(Checkpoint(name, options))


def kv_bytes_per_token(name: str, options: Options) -> int:
    """Return the size of one token's 16-bit KV, from the config alone."""
    path = gguf_path(name, options)
    with explained(f"the size of the KV of {name} is not in its configuration"):
        config = GgufFile(path).config() if path else load_config(name, options)
        config = config.get_text_config(decoder=True)
        # Recurrent layers, and those that share another layer's KV, cache nothing for a token.
        layers = enumerate(DynamicCache(config=config).layers)
        with_kv = [number for number, layer in layers if isinstance(layer, DynamicLayer)]
        return 2 * sum(_cached_values(layer_config(config, number)) for number in with_kv)


def _cached_values(layer: Any) -> int:
    """Return how many values an attention layer with this config caches for a token."""
    if latent := getattr(layer, "kv_lora_rank", None):
        return int(latent + layer.qk_rope_head_dim)
    heads = layer.num_attention_heads
    head_dim = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return int(2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_dim)


def _read_config(checkpoint: Checkpoint) -> Any:
    with explained(f"the config of {checkpoint} does not load"):
        if not (path := checkpoint.path("config.json")):
            raise not_a_model(checkpoint, "config.json")
        settings = check_plain_json(path)
        if (family := settings.get("model_type")) == "internlm2":
            if settings.get("quantization_config"):
                raise ModelError("a quantized InternLM2 is not supported; use the 16-bit one")
            return internlm2.as_llama(settings)
        config = AutoConfig.from_pretrained(checkpoint.name, **checkpoint.load_options)
    check_config(config)
    if family not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and "auto_map" not in settings:
        raise ModelError(f"a {family} model is not a causal language model")
    return config


def _read_model(checkpoint: Checkpoint, config: Any) -> Any:
    with explained(f"the weights of {checkpoint} do not load"):
        settings = checkpoint.json("config.json") or {}
        quantization = pop_settings(config)
        tensors = mapped_tensors(checkpoint, settings.get("transformers_weights"))
        weights = with_quantized_layers(tensors, quantization, checkpoint)
        model_class, config = _model_class(checkpoint, config)
        if settings.get("model_type") == "internlm2":
            weights = internlm2.renamed(config, tensors)
        if weights is tensors:
            model = _load_with_transformers(model_class, config, tensors, checkpoint)
        else:
            model = _assemble(empty_model(config, model_class), weights, str(checkpoint))
    model.name_or_path = model.config.name_or_path = checkpoint.name
    with explained(f"the generation config of {checkpoint} does not load"):
        model.generation_config = _generation_config(checkpoint, settings)
    return model


def _model_class(checkpoint: Checkpoint, config: Any) -> tuple[Any, Any]:
    """Return the class that `AutoModelForCausalLM` would choose, and the config that it takes."""
    code = getattr(config, "auto_map", {}).get(AUTO_CLASS)
    if code and checkpoint.options.trust_remote_code:
        remote: Any = get_class_from_dynamic_module(code, checkpoint.name, **checkpoint.hub_options)
        remote.register_for_auto_class(AUTO_CLASS)
        return add_generation_mixin_to_remote_model(remote), config
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        advice = "; to run its own code, give trust_remote_code=True" if code else ""
        raise ModelError(f"`transformers` has no causal {config.model_type} model{advice}")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_text_only = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_only else config


def _load_with_transformers(
    model_class: Any, config: Any, tensors: dict[str, Tensor], checkpoint: Checkpoint
) -> Any:
    """Load a checkpoint that is not quantized.

    Under a `weight_budget` the dtype is not converted here, because that would bring all weights
    into memory.
    """
    options, source = checkpoint.options, str(checkpoint)
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype="auto" if options.weight_budget else options.dtype or "auto",
        ignore_mismatched_sizes=True,  # so that they are reported
        output_loading_info=True,
    )
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise wrong_shape(source, name, found, expected, config)
    if report["missing_keys"]:  # `transformers` has initialized them randomly
        raise missing_weight(source, min(report["missing_keys"]))
    check_unused(model, report["unexpected_keys"], tensors, source)
    return model


def _assemble(model: Any, stored: Mapping[str, Weight], source: str) -> Any:
    weights = renamed(model, stored)
    awq.scale_activations(model, weights)
    fill(model, lambda name: weights.pop(name, None), source)
    check_unused(model, weights, weights, source)
    return model


def _generation_config(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> GenerationConfig:
    """Return the checkpoint's generation config, or else what its config.json says of that."""
    stated = checkpoint.json("generation_config.json")
    if stated is None:
        merged = {**(settings.get("text_config") or {}), **settings}
        stated = {key: merged[key] for key in merged.keys() & vars(GenerationConfig())}
    return GenerationConfig.from_dict(stated)
