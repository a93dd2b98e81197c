"""Checks that reject, with the reason, a model that would not be served correctly."""

import weakref
from typing import Any

from torch import nn
from transformers import GenerationMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from kvboost.errors import ModelError

NO_LIMIT = 1 << 20  # the context length of a model whose config states none


def check_config(config: Any) -> None:
    """Raise `ModelError` if the config alone shows that the model is unsupported."""
    family = config.model_type
    if getattr(config, "is_encoder_decoder", False):
        raise ModelError(f"{family} is an encoder-decoder model; KVBoost serves causal ones")
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    ):
        raise ModelError(f"this {family} model is encoder-only, so it does not generate text")
    if family == "doge":
        raise ModelError(
            "doge attends to its top-k keys, and breaks ties differently in chunked prefill"
        )
    if not getattr(config, "is_causal", True):
        raise ModelError("the model attends in both directions, so no part of its KV is final")


def check_model(model: Any) -> None:
    """Raise `ModelError` unless this is a fully loaded, unwrapped causal language model."""
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise ModelError(
            f"expected a loaded `transformers` model, not {type(model).__name__}; "
            "for a name or a folder, call KVBoost.from_pretrained"
        )
    check_config(model.config)
    if getattr(model, "is_quantized", False):
        raise ModelError("a model that `transformers` has quantized cannot be served")
    for name, module in model.named_modules():
        kind = type(module)
        if kind.__module__.startswith("peft."):
            raise ModelError("the model holds a PEFT adapter; merge it, or use load_adapter")
        if "forward" in vars(module):
            raise ModelError(
                f"the forward of {name or 'the model'} ({kind.__name__}) has been replaced; "
                "load the model without offloading or compiling"
            )
    if not isinstance(model, GenerationMixin):
        raise ModelError(
            f"a {type(model).__name__} does not generate text; load it with AutoModelForCausalLM"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(f"the weights of {name} are not loaded")


def context_length_of(config: Any) -> int:
    """Return the context length that a config states."""
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        if (getattr(config, name, None) or 0) > 0:
            return int(getattr(config, name))
    return NO_LIMIT


class WeightWatch:
    """Detects in-place changes to a model's weights, which would make cached KV stale."""

    def __init__(self, model: nn.Module) -> None:
        tracked = (weight for weight in model.parameters() if not weight.is_inference())
        self._versions = [(weakref.ref(weight), weight._version) for weight in tracked]

    def check(self) -> None:
        for reference, version in self._versions:
            if (weight := reference()) is not None and weight._version != version:
                raise ModelError("the model's weights have changed; make a new KVBoost for it")
