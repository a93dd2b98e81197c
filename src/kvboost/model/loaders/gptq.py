"""Reads GPTQ checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvboost.errors import ModelError
from kvboost.model.loaders.grouped import IntegerLinear, unpack_words

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less 1


def check_settings(settings: Mapping[str, Any]) -> None:
    if (layout := _layout(settings)) not in ZERO_OFFSETS:
        raise ModelError(
            f"this GPTQ checkpoint is in the {layout} layout; use one in the gptq or gptq_v2 layout"
        )
    for name in ("rotation", "adapter"):
        if settings.get(name):
            raise ModelError(
                f"this GPTQ checkpoint needs its {name} at run time, which is not supported; use "
                "one that was quantized without it"
            )


def read_layer(parts: dict[str, Tensor], settings: Mapping[str, Any]) -> IntegerLinear | None:
    """Read a layer. Its bits and group size come from its tensors, since layers may differ."""
    if "qweight" not in parts:
        return None
    words = parts.pop("qweight")  # [inputs * bits / 32, outputs]
    zeros = parts.pop("qzeros")  # [groups, outputs * bits / 32]
    scales, groups = parts.pop("scales"), parts.pop("g_idx", None)
    count, outputs = scales.shape
    bits, rest = divmod(32 * zeros.shape[1], outputs)
    if rest or bits not in (2, 3, 4, 8) or not words.dtype == zeros.dtype == torch.int32:
        raise ValueError("it does not have 2, 3, 4 or 8 bits in int32 words")
    if words.shape[1] != outputs:
        raise ValueError("its quants and its scales have different outputs")
    inputs, size = 32 * len(words) // bits, int(settings.get("group_size") or -1)
    if groups is not None:
        size = int((groups == 0).sum())
    elif settings.get("desc_act") and count > 1 and not settings.get("static_groups"):
        raise ValueError("it has no g_idx, which desc_act needs")
    elif size < 1 or -(-inputs // size) != count:
        size = inputs // count
    zeros = unpack_words(zeros, bits) + ZERO_OFFSETS[_layout(settings)] & (1 << bits) - 1
    return IntegerLinear(
        (outputs, inputs), (1, size), bits, words, scales.T, zeros.T, groups, transposed=True
    )


def _layout(settings: Mapping[str, Any]) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
