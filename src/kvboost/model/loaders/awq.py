"""Reads AWQ checkpoints in the 4-bit GEMM layout, and keeps their weights at 4 bits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kvboost.errors import ModelError
from kvboost.kernels import Quantized
from kvboost.model.layers.weights import QuantizedModule


class AwqLinear(QuantizedModule):
    """A linear layer with weights in AWQ's GEMM layout."""

    qweight: Tensor  # [inputs, outputs / 8], int32
    qzeros: Tensor  # [groups, outputs / 8], int32
    scales: Tensor  # [groups, outputs]

    def quantized(self, outputs: slice) -> Quantized:
        words = slice(outputs.start // 8, -(-outputs.stop // 8))
        rows = slice(outputs.start % 8, outputs.stop - 8 * words.start)
        quants, zeros = (_nibbles(x[:, words]).T[rows] for x in (self.qweight, self.qzeros))
        return Quantized.from_integers(quants, 4, self.scales[:, outputs].T, zeros)


class ScaledActivation(nn.Module):
    """An activation whose output AWQ divides by the scales that it folded into the next layer."""

    def __init__(self, activation: nn.Module, channels: int) -> None:
        super().__init__()
        self.act, self.scales = activation, nn.Parameter(torch.empty(channels), False)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x) / self.scales.to(x.dtype)  # type: ignore[no-any-return]


def scale_activations(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Make room in an empty model for the activation scales that a checkpoint has."""
    for path, module in list(model.named_modules()):
        scales = weights.get(f"{path}.scales")
        if isinstance(scales, Tensor) and scales.ndim == 1 and not module.state_dict():
            model.set_submodule(path, ScaledActivation(module, len(scales)))


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise `ModelError` unless the `quantization_config` is 4-bit GEMM with zero points."""
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    bits, zeros = settings.get("bits", settings.get("w_bit", 4)), settings.get("zero_point", True)
    if (layout, bits, zeros) != ("gemm", 4, True):
        raise ModelError(
            f"this AWQ checkpoint has {bits} bits in the {layout} layout, with zero_point {zeros}; "
            "only 4 bits in the GEMM layout, with zero points, are supported"
        )


def read_layer(parts: dict[str, Tensor], settings: Mapping[str, Any]) -> AwqLinear | None:
    if "qweight" not in parts:
        return None
    weight, zeros, scales = (parts.pop(key) for key in ("qweight", "qzeros", "scales"))
    if not (
        weight.ndim == zeros.ndim == scales.ndim == 2
        and weight.dtype == zeros.dtype == torch.int32
        and scales.shape == (len(zeros), 8 * zeros.shape[1]) == (len(zeros), 8 * weight.shape[1])
        and len(zeros)
        and len(weight) % (32 * len(zeros)) == 0
    ):
        raise ValueError("it is not in AWQ's GEMM layout, with groups of a multiple of 32")
    return AwqLinear((scales.shape[1], len(weight)), qweight=weight, qzeros=zeros, scales=scales)


def _nibbles(words: Tensor) -> Tensor:
    """Unpack int32 words, which hold 8 columns from the lowest bits up: 0, 2, 4, 6, 1, 3, 5, 7."""
    halves = torch.unflatten(words.contiguous().view(torch.uint8), 1, (-1, 2, 2))
    return torch.stack([halves & 15, halves >> 4], 4).permute(0, 1, 3, 4, 2).flatten(1)
