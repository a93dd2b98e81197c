"""AWQ checkpoints in the 4-bit GEMM layout, which stay at 4 bits."""

from collections.abc import Mapping
from math import gcd
from typing import Any

import torch
from torch import Tensor

from kvboost.errors import ModelError
from kvboost.kernels import Code, Quantized
from kvboost.model.layers.weights import QuantizedModule


class Gemm(QuantizedModule):
    qweight: Tensor  # [inputs, outputs / 8], int32
    qzeros: Tensor  # [groups, outputs / 8], int32
    scales: Tensor  # [groups, outputs]

    @property
    def code(self) -> Code:
        return Code(4, gcd(self.shape[1] // len(self.scales), 128), has_zeros=True)

    def quantized(self, outputs: slice) -> Quantized:
        words = slice(outputs.start // 8, -(-outputs.stop // 8))
        blocks = self.shape[1] // len(self.scales) // self.code.block
        scales, zeros = (
            x.T.repeat_interleave(blocks, 1)
            for x in (self.scales[:, outputs].half(), _nibbles(self.qzeros[:, words]))
        )
        return Quantized(self.code, _nibbles(self.qweight[:, words]).T.contiguous(), scales, zeros)


def check_settings(settings: Mapping[str, Any]) -> None:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits, zeros = settings.get("bits", settings.get("w_bit", 4)), settings.get("zero_point", True)
    if (layout, bits, zeros) != ("gemm", 4, True):
        raise ModelError(
            f"this AWQ checkpoint has {bits} bits in the {layout} layout, with zero_point {zeros}; "
            "only 4 bits in the GEMM layout, with zero points, are supported"
        )


def weight_of(name: str, tensors: Mapping[str, Tensor]) -> Tensor | Gemm | None:
    layer = name.removesuffix(".weight")
    if f"{layer}.qweight" not in tensors:
        return tensors.get(name)
    parts = {key: tensors.get(f"{layer}.{key}", torch.empty(0)) for key in Gemm.__annotations__}
    weight, zeros, scales = parts.values()
    if not (
        weight.ndim == zeros.ndim == scales.ndim == 2
        and weight.dtype == zeros.dtype == torch.int32
        and scales.shape == (len(zeros), 8 * zeros.shape[1]) == (len(zeros), 8 * weight.shape[1])
        and len(zeros)
        and len(weight) % (32 * len(zeros)) == 0
    ):
        raise ModelError(f"{layer} is not in AWQ's GEMM layout, with groups of a multiple of 32")
    return Gemm((scales.shape[1], len(weight)), **parts)


def _nibbles(words: Tensor) -> Tensor:
    """A word holds 8 columns, from its lowest bits on in the order 0, 2, 4, 6, 1, 3, 5, 7."""
    halves = torch.unflatten(words.contiguous().view(torch.uint8), 1, (-1, 2, 2))  # of a word
    return torch.stack([halves & 15, halves >> 4], 4).permute(0, 1, 3, 4, 2).flatten(1)
