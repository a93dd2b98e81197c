"""Accounts for the tensors of a checkpoint that the model has no place for."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from kvboost.errors import ModelError

# Buffers that older versions of a model stored, and that it now computes.
COMPUTED = r"inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask|_extra_state"
MASKS = r"(attn|attention)\.bias"
# Activations and KV are not quantized as the checkpoint's author did, so their scales are not used.
ACTIVATION_SCALES = (
    r"(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|input_scale_ub"
)
HARMLESS = re.compile(rf"(^|\.)({COMPUTED}|{MASKS}|{ACTIVATION_SCALES})$")
# Settings that count the multi-token prediction layers, which are numbered after the model's own.
MTP_SETTINGS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"

log = logging.getLogger("kvboost")


def check_unused(model: Any, names: Iterable[str], tensors: Mapping[str, Any], source: str) -> None:
    """Raise `ModelError` if leaving out one of the tensors `names` could change the logits.

    A separate component, such as a vision tower or a value head, is left out with a log line.
    """
    declared = model._keys_to_ignore_on_load_unexpected or ()
    components, buffers = set(), dict(model.named_buffers())
    for name in sorted(names):
        if HARMLESS.search(name) or any(re.search(pattern, name) for pattern in declared):
            continue
        if name in buffers:  # a stored copy of one that the model computes
            continue
        if name.endswith(".bias") and name in tensors and not tensors[name].any():
            continue
        modules, rest = max(
            (_descend(model, x) for x in (name, f"{model.base_model_prefix}.{name}")),
            key=lambda found: -len(found[1]),
        )
        in_a_layer = any(isinstance(module, nn.ModuleList) for module in modules)
        is_extra_layer = isinstance(modules[-1], nn.ModuleList) and rest[0].isdigit()
        if is_extra_layer and int(rest[0]) >= len(modules[-1]) + _mtp_layers(model.config):
            raise ModelError(
                f"{source} has more layers than the {len(modules[-1])} of its config, as {name} "
                "shows; correct config.json, or to run only those layers, load the model with "
                "`transformers` and pass it to KVBoost(model, tokenizer)"
            )
        if not is_extra_layer and (in_a_layer or not any(True for _ in modules[-1].children())):
            raise ModelError(
                f"{source} has weights that a {model.config.model_type} model with this config "
                f"does not use, such as {name}; correct config.json, or if they are not needed, "
                "load the model with `transformers` and pass it to KVBoost(model, tokenizer)"
            )
        components.add(name.removesuffix("." + ".".join(rest[1:])))
    if components:
        message = "these parts of %a take no part in generating text, and are not loaded: %a"
        log.warning(message, source, sorted(components))


def _descend(model: nn.Module, name: str) -> tuple[list[Any], list[str]]:
    """Return the modules along a tensor's name, as far as they exist, and the rest of the name."""
    modules, rest = [model], name.split(".")
    with suppress(AttributeError):
        while len(rest) > 1:
            modules.append(modules[-1].get_submodule(rest[0]))
            del rest[0]
    return modules, rest


def _mtp_layers(config: Any) -> int:
    config = config.get_text_config(decoder=True)
    return max(int(getattr(config, name, 0) or 0) for name in MTP_SETTINGS)
