"""Weights as small integers, in the one layout that every kernel reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64  # outputs, as in csrc/kernels.h


@dataclass(frozen=True)
class Code:
    """A weight is (code - zero) * scale. `block` inputs of one output share a zero and a scale."""

    bits: int
    block: int
    has_zeros: bool = False  # or else every zero is the middle code

    def __post_init__(self) -> None:
        kinds = (8, False), (4, False), (4, True)
        if (self.bits, self.has_zeros) not in kinds or self.block not in (32, 64, 128):
            raise ValueError(f"no kernel reads {self}")

    @property
    def header(self) -> int:
        """The bytes of a group's block that come before its codes."""
        return GROUP * (4 if self.has_zeros else 2)


@dataclass(frozen=True)
class Quantized:
    code: Code
    codes: Tensor  # [outputs, inputs], uint8
    scales: Tensor  # [outputs, blocks], float16
    zeros: Tensor | None = None  # [outputs, blocks], uint8

    def to(self, device: torch.device) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return Quantized(self.code, self.codes.to(device), self.scales.to(device), zeros)

    def expanded(self) -> Tensor:  # [outputs, inputs], float32
        zeros = 1 << self.code.bits - 1 if self.zeros is None else self.zeros[..., None]
        blocks = torch.unflatten(self.codes, 1, (-1, self.code.block)).float() - zeros
        return blocks.mul_(self.scales[..., None].float()).flatten(1)

    def packed(self) -> Tensor:  # [groups, blocks, bytes], uint8
        """A block is its scales, its zeros, and then words of 32 bits: [words][GROUP].

        A word's two halves hold even and odd inputs, the first in the lowest bits.
        """
        outputs, bits = len(self.codes), self.code.bits

        def grouped(x: Tensor) -> Tensor:
            padding = (0, 0, 0, -outputs % GROUP)
            return torch.unflatten(functional.pad(x, padding) if padding[-1] else x, 0, (-1, GROUP))

        headers = [self.scales] + ([] if self.zeros is None else [self.zeros.short()])
        parts = [grouped(x).transpose(1, 2).contiguous().view(torch.uint8) for x in headers]
        codes = grouped(self.codes).unflatten(2, (self.scales.shape[1], -1, 2, 8 // bits, 2))
        dense = codes[..., 0, :] if bits == 8 else codes[..., 0, :] | codes[..., 1, :] << 4
        words = dense.transpose(-1, -2).contiguous().flatten(-2).view(torch.int32)[..., 0]
        words = words.permute(0, 2, 3, 1).contiguous().flatten(2).view(torch.uint8)
        return torch.cat([*parts, words], 2)


def unpacked(packed: Tensor, code: Code, outputs: Tensor) -> Quantized:
    """The rows `outputs` of the matrix that was packed."""
    group, column = outputs // GROUP, outputs % GROUP
    header = packed[..., : code.header].view(torch.int16).unflatten(2, (-1, GROUP))
    header = header[group, :, :, column]
    words = packed[..., code.header :].view(torch.int32).unflatten(2, (-1, GROUP))
    shifts = torch.arange(0, 16, code.bits, dtype=torch.int32, device=packed.device)
    shifts = torch.stack([shifts, shifts + 16], 1).flatten()
    codes = words[group, :, :, column][..., None] >> shifts & (1 << code.bits) - 1
    zeros = header[..., 1].byte() if code.has_zeros else None
    return Quantized(code, codes.flatten(1).byte(), header[..., 0].view(torch.float16), zeros)
