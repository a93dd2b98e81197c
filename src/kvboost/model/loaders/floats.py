"""Reads FP8 checkpoints, and the MXFP4 experts of gpt-oss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from kvboost.model.layers.experts import ExpertMatrices
from kvboost.model.loaders.grouped import Fp4Linear, Fp8Linear, Shape, as_grid, tile_of

USUAL_BLOCK = 128, 128


def read_fp8_layer(parts: dict[str, Tensor], settings: Mapping[str, Any]) -> Fp8Linear | None:
    height, width = settings.get("weight_block_size") or USUAL_BLOCK
    return fp8_layer(parts, [(height, width)])


def fp8_layer(parts: dict[str, Tensor], tiles: list[Shape]) -> Fp8Linear | None:
    """Read an FP8 weight and its scales, which multiply it under either of their names."""
    weight = parts.get("weight")
    name = next((x for x in ("weight_scale", "weight_scale_inv") if x in parts), None)
    if weight is None or not name or not is_fp8(weight) or weight.ndim != 2:
        return None
    scales = as_grid(parts.pop(name))
    tile = tile_of((len(weight), weight.shape[1]), scales, tiles)
    return Fp8Linear(tile, parts.pop("weight"), scales)


def is_fp8(x: Tensor) -> bool:
    return str(x.dtype).startswith("torch.float8")


def read_mxfp4_experts(parts: dict[str, Tensor]) -> dict[str, ExpertMatrices]:
    """Read each projection that has `_blocks` of [experts, outputs, groups, 16] and `_scales`."""
    projections = {}
    for name in [key.removesuffix("_blocks") for key in parts if key.endswith("_blocks")]:
        experts = zip(parts.pop(f"{name}_blocks"), parts.pop(f"{name}_scales"), strict=True)
        projections[name] = ExpertMatrices([Fp4Linear(x.flatten(1), y) for x, y in experts])
    return projections
