"""Recognizes a quantized checkpoint, and finds its quantized layers."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvboost.errors import ModelError
from kvboost.model.layers.weights import QuantizedModule
from kvboost.model.loaders import awq, compressed, floats, gptq
from kvboost.model.loaders.assemble import Weight
from kvboost.model.loaders.checkpoint import Checkpoint

Settings = Mapping[str, Any]  # a `quantization_config`
Parts = dict[str, Tensor]  # the tensors of one module, by their last name


@dataclass(frozen=True)
class Method:
    """How to read the checkpoints of one `quant_method`.

    `read_layer` removes the parts that it uses. It returns None for a layer that is not quantized,
    and raises `ValueError` or `KeyError` for a malformed one.
    """

    read_layer: Callable[[Parts, Settings], QuantizedModule | None] = lambda parts, settings: None
    check_settings: Callable[[Settings], None] = lambda settings: None


METHODS = {
    "awq": Method(awq.read_layer, awq.check_settings),
    "gptq": Method(gptq.read_layer, gptq.check_settings),
    "compressed-tensors": Method(compressed.read_layer, compressed.check_settings),
    "fp8": Method(floats.read_fp8_layer),
    "fbgemm_fp8": Method(floats.read_fp8_layer),
    "mxfp4": Method(),  # only its experts are quantized
    "": Method(floats.read_fp8_layer),  # FP8 weights with scales need no settings
}
# Before `transformers` knew them, AutoGPTQ and AutoAWQ wrote their settings to files of their own.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
MATRIX = re.compile(r"(weight|weight_packed|_proj)$")

log = logging.getLogger("kvboost")


def pop_settings(config: Any) -> Settings:
    """Remove the quantization settings from a config, and return them. They may be empty."""
    found = [
        vars(each).pop(name, None)
        for each in (config, config.get_text_config(decoder=True))
        for name in ("quantization_config", "compression_config")
        if name == "quantization_config" or "quant_method" in (vars(each).get(name) or ())
    ]
    if not (settings := next(filter(None, found), None)):
        return {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return {"quant_method": "bitsandbytes" if is_bitsandbytes else "unnamed"} | dict(settings)


def with_quantized_layers(
    tensors: dict[str, Tensor], settings: Settings, checkpoint: Checkpoint
) -> Mapping[str, Weight]:
    """Return the weights with a module for each quantized layer, or `tensors` if there is none."""
    if not settings and any(key.endswith(".qweight") for key in tensors):
        settings = _settings_from_file(checkpoint)
    name = str(settings.get("quant_method", "")).lower()
    quantized = [key for key, x in tensors.items() if _is_quantized(key, x)]
    if name not in METHODS and (quantized or name != "bitsandbytes"):
        raise ModelError(
            f"{checkpoint} is quantized with the {name} method, which is not supported; use a "
            f"16-bit or GGUF checkpoint, or one of {', '.join(filter(None, METHODS))}"
        )
    method = METHODS.get(name, Method())
    weights = _read_modules(tensors, method, settings, checkpoint)
    if all(isinstance(x, Tensor) for x in weights.values()):
        # With neither settings nor scales, FP8 is only a narrow dtype.
        quantized = [key for key in quantized if name or not floats.is_fp8(tensors[key])]
        weights = tensors
    if unread := [key for key in quantized if isinstance(weights.get(key), Tensor)]:
        cause = f"is in no known {name} layout" if name else "has no quantization_config"
        raise ModelError(
            f"{min(unread)} of {checkpoint} is quantized, but {cause}; restore the checkpoint's "
            "own config.json, or use a 16-bit or GGUF checkpoint"
        )
    if name and weights is tensors:
        log.warning("%a has no %s weights, so it is loaded as it is", str(checkpoint), name)
    return weights


def _read_modules(
    tensors: Mapping[str, Tensor], method: Method, settings: Settings, checkpoint: Checkpoint
) -> Mapping[str, Weight]:
    method.check_settings(settings)
    modules: dict[str, Parts] = defaultdict(dict)
    for key, x in tensors.items():
        last = key.rpartition(".")[2]
        modules[key.removesuffix(last)][last] = x
    weights: dict[str, Weight] = {}
    for prefix, parts in modules.items():
        try:
            read: dict[str, Weight] = {**floats.read_mxfp4_experts(parts)}
            if layer := method.read_layer(parts, settings):
                layer.quant_format  # noqa: B018, as it raises if no kernel takes the layer
                read["weight"] = layer
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            reason = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
            raise ModelError(
                f"the quantized layer {prefix[:-1]} of {checkpoint} cannot be served: {reason}; "
                "use another quantization of this model"
            ) from error
        weights |= {prefix + last: x for last, x in {**parts, **read}.items()}
    return weights


def _settings_from_file(checkpoint: Checkpoint) -> Settings:
    for file, method in SETTINGS_FILES.items():
        if settings := checkpoint.json(file):
            return {"quant_method": method} | settings
    return {}


def _is_quantized(key: str, x: Tensor) -> bool:
    return (
        bool(MATRIX.search(key)) and x.ndim > 1 and (x.itemsize == 1 or not x.is_floating_point())
    )
