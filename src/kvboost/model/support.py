"""Refuses, with the reason, a model that would not be served correctly."""

import weakref
from typing import Any

from torch import nn

from kvboost.errors import ModelError

FAMILIES = ("llama", "mistral", "qwen2")
# Within the model's context, these give each position one rotation, whatever the text's length.
ROTARY_KINDS = ("default", "linear", "llama3", "yarn", "dynamic")


def check_config(config: Any) -> None:
    """What can be told before any weights are fetched."""
    family = config.model_type
    supported = f"KVBoost serves these families: {', '.join(FAMILIES)}"
    rotary = getattr(config.get_text_config(), "rope_parameters", None)
    if not rotary:
        raise ModelError(
            f"text cannot be moved in a {family} model: its positions are not rotary. {supported}"
        )
    if family not in FAMILIES:
        raise ModelError(f"{family} models are not supported. {supported}")
    if rotary["rope_type"] not in ROTARY_KINDS:
        raise ModelError(
            f"{rotary['rope_type']} rotary scaling is not supported; "
            f"these kinds are: {', '.join(ROTARY_KINDS)}"
        )
    if rotary.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"a partial_rotary_factor is not supported in a {family} model")
    if getattr(config, "quantization_config", None):
        raise ModelError("quantized checkpoints are not supported; use the 16-bit one")
    if not getattr(config, "is_causal", True):
        raise ModelError("the model attends in both directions, so no part of its KV is final")


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise ModelError(
            f"expected a loaded `transformers` model, not {type(model).__name__}; "
            "for a name or a folder, call KVBoost.from_pretrained"
        )
    config: Any = model.config
    check_config(config)
    stock = ("torch.nn.", "transformers.activations", f"transformers.models.{config.model_type}.")
    for name, module in model.named_modules():
        kind = type(module)
        if not kind.__module__.startswith(stock) or "forward" in vars(module):
            raise ModelError(
                f"{name or 'the model'} ({kind.__name__}) does not run stock `transformers` code; "
                "merge any adapter, and load the model without quantization or offloading"
            )
    if not type(model).__name__.endswith("ForCausalLM"):
        raise ModelError(
            f"a {type(model).__name__} does not generate text; load it with AutoModelForCausalLM"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ModelError(f"the weights of {name} are not loaded")


class WeightWatch:
    """Notices when a model's owner changes its weights in place, which would make KV stale."""

    def __init__(self, model: nn.Module) -> None:
        tracked = (each for each in model.parameters() if not each.is_inference())
        self._versions = [(weakref.ref(each), each._version) for each in tracked]

    def check(self) -> None:
        for reference, version in self._versions:
            if (weight := reference()) is not None and weight._version != version:
                raise ModelError("the model's weights have changed; make a new KVBoost for it")
