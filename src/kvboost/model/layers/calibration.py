"""A calibration: a low-rank correction to the queries of rows that attend to approximate KV.

It follows ATTUNER (arXiv 2609.36722). The file is safetensors. For each corrected layer it has
`NAME.a`, [rank, inputs], and `NAME.b`, [outputs, rank], and the layer's output gains `b @ a @ x`.
"""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from kvboost.errors import ModelError, explained
from kvboost.kernels import ReferenceKernels
from kvboost.model.layers.lora import Adapter

FORMAT = "kvboost-calibration-1"
# The linear layers that give queries. The last three give keys and values with them.
QUERY_LAYER = re.compile(r".*\.(q_proj|q_b_proj|qkv_proj|query_key_value|Wqkv)")

Corrections = Mapping[str, tuple[Tensor, Tensor]]  # `a` and `b`, by layer name


def calibration_bytes(corrections: Corrections, fingerprint: bytes, ratio: float) -> bytes:
    """Return the file for corrections that were learned at this `recompute_ratio`."""
    tensors = {
        f"{name}.{half}": x.detach().to("cpu", torch.bfloat16).contiguous()
        for name, pair in corrections.items()
        for half, x in zip("ab", pair, strict=True)
    }
    return save(
        tensors, {"format": FORMAT, "model": fingerprint.hex(), "recompute_ratio": str(ratio)}
    )


def read_calibration(path: str, fingerprint: bytes) -> Corrections:
    """Read a file's corrections, or raise `ModelError` if it is not for these weights."""
    with (
        explained(f"the calibration {path} does not load"),
        safe_open(Path(path).expanduser(), "pt") as file,
    ):
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError("it is not a file from `kvboost calibrate`")
        if metadata.get("model") != fingerprint.hex():
            raise ValueError("it was made for other weights; run `kvboost calibrate` with these")
        names = sorted({key.rpartition(".")[0] for key in list(file.keys())})
        return {
            x: (file.get_tensor(f"{x}.a").clone(), file.get_tensor(f"{x}.b").clone()) for x in names
        }


def as_adapter(
    corrections: Corrections,
    layers: Mapping[str, tuple[int, int]],
    kernels: ReferenceKernels,
    device: torch.device,
) -> Adapter:
    """Pack corrections for the kernels. `layers` gives each query layer's (outputs, inputs)."""
    dtype, deltas = torch.bfloat16 if kernels.is_native else torch.float32, {}
    for name, (a, b) in corrections.items():
        outputs, inputs = layers.get(name, (0, 0))
        fits = a.shape[1:] == (inputs,) and b.shape == (outputs, len(a)) and b.numel()
        if not fits or not (a.isfinite().all() and b.isfinite().all()):
            raise ModelError(f"the calibration is damaged: its {name} does not fit the model")
        first, second = (kernels.pack(x.to(device, dtype), None) for x in (a, b))
        deltas[name] = first, second
    return Adapter(b"", None, kernels, deltas, is_calibration=True)
