"""Quantized weights, and the one packed layout in which every kernel reads them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64  # outputs that are packed together, as in csrc/kernels.h


@dataclass(frozen=True)
class QuantFormat:
    """A block quantization format, in which a weight is (quant - zero) * scale.

    A quant is an unsigned integer of `bits` bits. Each `block` consecutive inputs of one output
    share a zero point and a scale.
    """

    bits: int
    block: int
    has_zeros: bool = False  # otherwise every zero point is the middle of the range

    def __post_init__(self) -> None:
        supported = (8, False), (4, False), (4, True)
        if (self.bits, self.has_zeros) not in supported or self.block not in (32, 64, 128):
            raise ValueError(f"no kernel supports {self}")

    @property
    def header(self) -> int:
        """The bytes of scales and zero points that precede the quants of a packed block."""
        return GROUP * (4 if self.has_zeros else 2)


@dataclass(frozen=True)
class Quantized:
    """A quantized weight matrix before packing, with one byte for each quant."""

    quant_format: QuantFormat
    quants: Tensor  # [outputs, inputs], uint8
    scales: Tensor  # [outputs, blocks], float16
    zeros: Tensor | None = None  # [outputs, blocks], uint8

    def to(self, device: torch.device) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return Quantized(self.quant_format, self.quants.to(device), self.scales.to(device), zeros)

    def dequantize(self) -> Tensor:  # [outputs, inputs], float32
        zeros = 1 << self.quant_format.bits - 1 if self.zeros is None else self.zeros[..., None]
        blocks = torch.unflatten(self.quants, 1, (-1, self.quant_format.block)).float() - zeros
        return blocks.mul_(self.scales[..., None].float()).flatten(1)

    def pack(self) -> Tensor:  # [groups, blocks, bytes], uint8
        """Return the packed layout, in groups of GROUP outputs.

        A block holds its scales, its zero points, and then 32-bit words: [words][GROUP]. The two
        halves of a word hold the even and the odd inputs, the first in the lowest bits.
        """
        outputs, bits = len(self.quants), self.quant_format.bits

        def grouped(x: Tensor) -> Tensor:
            padding = (0, 0, 0, -outputs % GROUP)
            return torch.unflatten(functional.pad(x, padding) if padding[-1] else x, 0, (-1, GROUP))

        headers = [self.scales] + ([] if self.zeros is None else [self.zeros.short()])
        parts = [grouped(x).transpose(1, 2).contiguous().view(torch.uint8) for x in headers]
        quants = grouped(self.quants).unflatten(2, (self.scales.shape[1], -1, 2, 8 // bits, 2))
        dense = quants[..., 0, :] if bits == 8 else quants[..., 0, :] | quants[..., 1, :] << 4
        words = dense.transpose(-1, -2).contiguous().flatten(-2).view(torch.int32)[..., 0]
        words = words.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)
        return torch.cat([*parts, words], 2)


def unpack_rows(packed: Tensor, quant_format: QuantFormat, outputs: Tensor) -> Quantized:
    """Return the rows `outputs` of a packed matrix."""
    group, column = outputs // GROUP, outputs % GROUP
    header = packed[..., : quant_format.header].view(torch.int16).unflatten(2, (-1, GROUP))
    header = header[group, :, :, column]
    words = packed[..., quant_format.header :].view(torch.int32).unflatten(2, (-1, GROUP))
    shifts = torch.arange(0, 16, quant_format.bits, dtype=torch.int32, device=packed.device)
    shifts = torch.stack([shifts, shifts + 16], 1).flatten()
    quants = words[group, :, :, column][..., None] >> shifts & (1 << quant_format.bits) - 1
    zeros = header[..., 1].byte() if quant_format.has_zeros else None
    return Quantized(
        quant_format, quants.flatten(1).byte(), header[..., 0].view(torch.float16), zeros
    )
