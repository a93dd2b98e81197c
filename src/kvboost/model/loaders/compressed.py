"""Reads compressed-tensors checkpoints, as LLM Compressor writes them.

A layer's format shows in its tensors, so the config's `targets` and `ignore` need no matching.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kvboost.errors import ModelError
from kvboost.model.loaders.floats import fp8_layer
from kvboost.model.loaders.grouped import (
    Fp4Linear,
    GroupedLinear,
    IntegerLinear,
    Shape,
    as_grid,
    tile_of,
    unpack_words,
)

FORMATS = (
    "dense",
    "mixed-precision",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
)
FUSED_TRANSFORMS = "weight_input", "weight_output"  # these are in the stored weights already


def check_settings(settings: Mapping[str, Any]) -> None:
    for each in (settings, *_groups(settings), settings.get("sparsity_config") or {}):
        if (layout := each.get("format") or "dense") not in FORMATS:
            raise ModelError(
                f"the {layout} format of compressed-tensors is not supported; use a checkpoint "
                "with dense integer, FP8 or FP4 weights"
            )
    transforms = _groups(settings.get("transform_config") or {})
    if any(x.get("location") not in FUSED_TRANSFORMS for t in transforms for x in t["apply"]):
        raise ModelError(
            "this checkpoint transforms its activations at run time, which is not supported; use "
            "one that was quantized without online transforms"
        )


def read_layer(parts: dict[str, Tensor], settings: Mapping[str, Any]) -> GroupedLinear | None:
    quants = parts.get("weight_packed", parts.get("weight"))
    if quants is None or "weight_scale" not in parts:
        return None
    schemes = [group["weights"] for group in _groups(settings) if group.get("weights")]
    if quants.dtype in (torch.int8, torch.int32):
        return _integer_layer(parts, schemes)
    if quants.itemsize > 1:
        return None
    if parts.pop("weight_zero_point", torch.zeros(1)).float().any():
        raise ValueError("its floating-point quants have zero points")
    if "weight_packed" not in parts:
        return fp8_layer(parts, _tiles(schemes))
    parts.pop("weight_shape", None)
    divisor = parts.pop("weight_global_scale", None)
    return Fp4Linear(parts.pop("weight_packed"), parts.pop("weight_scale"), divisor)


def _integer_layer(parts: dict[str, Tensor], schemes: list[Any]) -> IntegerLinear:
    schemes = [scheme for scheme in schemes if scheme.get("type", "int") == "int"]
    if "weight_packed" in parts:
        quants = parts.pop("weight_packed")
        outputs, inputs = parts.pop("weight_shape").tolist()
        bits, rest = divmod(32 * quants.shape[1], inputs)
        if rest or len(quants) != outputs or bits not in [x.get("num_bits", 8) for x in schemes]:
            raise ValueError("its words do not hold its weight_shape at the config's num_bits")
    else:
        quants, bits = parts.pop("weight"), 8
        outputs, inputs = quants.shape
    scales, zeros = as_grid(parts.pop("weight_scale")), parts.pop("weight_zero_point", None)
    if zeros is None:
        if not any(scheme.get("symmetric", True) for scheme in schemes):
            raise ValueError("it is asymmetric, but has no weight_zero_point")
    elif zeros.dtype == torch.int32:  # packed along the outputs
        zeros = unpack_words(zeros.T, bits).T[: len(scales)]
    else:
        zeros = (as_grid(zeros).int() + (1 << bits - 1)).byte()
    groups = parts.pop("weight_g_idx", None)
    if groups is not None and bool((groups == -1).all()):  # it was never set
        groups = None
    tile = tile_of((outputs, inputs), scales, _tiles(schemes))
    return IntegerLinear((outputs, inputs), tile, bits, quants, scales, zeros, groups)


def _groups(settings: Mapping[str, Any]) -> list[Any]:
    groups = (settings.get("config_groups") or {}).values()
    return [group for group in groups if isinstance(group, Mapping)]


def _tiles(schemes: list[Any]) -> list[Shape]:
    """Return the groups and blocks of weights that the config gives a scale."""
    tiles = [(1, x["group_size"]) for x in schemes if (x.get("group_size") or 0) > 0]
    for block in filter(None, (x.get("block_structure") for x in schemes)):
        height, width = block.split("x") if isinstance(block, str) else block
        tiles.append((int(height), int(width)))
    return tiles
