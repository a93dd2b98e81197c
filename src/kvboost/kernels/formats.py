"""The table of quantized weight formats.

A `QuantFormat` is a description that the reference decoder, the C kernels and the Triton kernel all
follow, so a format that it can describe needs only a row here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

GROUP = 64  # outputs that are packed together, as in csrc/kernels.h
# A scale of dtype uint8 is an exponent e, and stands for 2 ** (e - 128).
SCALE_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.uint8

Fields = dict[str, Tensor]  # the parts of a matrix's blocks, each [outputs, blocks, bytes] of uint8


class Plane(NamedTuple):
    """An array that holds `bits` bits of each quant of a block.

    The first `run` quants take the lowest bits of `run` bytes, the next `run` quants take the bits
    above those, and so on until these bytes are full.
    """

    bits: int
    run: int = 4

    def place(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the byte and the shift at which each of these quants is stored."""
        run, per_byte = index // self.run, 8 // self.bits
        return run // per_byte * self.run + index % self.run, run % per_byte * self.bits


class Field(NamedTuple):
    """One part of a block. A packed block holds it as [length][GROUP] from the byte `start`."""

    dtype: torch.dtype
    length: int
    start: int

    @property
    def end(self) -> int:
        return self.start + GROUP * self.length * self.dtype.itemsize


@dataclass(frozen=True)
class QuantFormat:
    """A format in which a weight is `scale * sub_scale * value - min * sub_min`.

    A block is a run of inputs of one output. It has one scale, and perhaps a min or a zero point.
    The K-quants give each sub-block an integer sub-scale and sub-min too, which are 1 otherwise.

    A quant's value is its entry in the codebook, if there is one. With a min, it is the quant
    itself. Otherwise it is the quant less the zero point, which by default is the middle of the
    range. Quants of 8 bits are stored signed, with that middle already subtracted.
    """

    low: Plane
    high: Plane | None = None  # the bits above those of `low`
    block: int = 32
    sub_block: int = 32
    scale_dtype: torch.dtype = torch.float16
    offset: Literal["min", "zero"] | None = None
    sub_scale_bits: Literal[0, 4, 8] = 0  # at 4 bits, a sub-min shares its byte with the sub-scale
    codebook: tuple[int, ...] = ()

    @property
    def bits(self) -> int:
        return self.low.bits + (self.high.bits if self.high else 0)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields of a packed block, in order."""
        sub_blocks, has_min = self.block // self.sub_block, self.offset == "min"
        shapes = {
            "scale": (self.scale_dtype, 1),
            "min": (torch.float16, has_min),
            "zero": (torch.uint8, self.offset == "zero"),
            "sub_scales": (torch.int8, sub_blocks * bool(self.sub_scale_bits)),
            "sub_mins": (torch.int8, sub_blocks * (has_min and self.sub_scale_bits == 8)),
            "high": (torch.int32, self.block * (self.bits - self.low.bits) // 32),
            "low": (torch.int32, self.block * self.low.bits // 32),
        }
        fields, start = {}, 0
        for name, (dtype, length) in shapes.items():
            if length:
                fields[name] = Field(dtype, int(length), start)
                start = fields[name].end
        return fields

    @property
    def block_bytes(self) -> int:
        """The size of one packed block of GROUP outputs."""
        return self.fields["low"].end

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return -(-outputs // GROUP), inputs // self.block, self.block_bytes


class GgufType(NamedTuple):
    """A tensor type of GGUF files."""

    quant_format: QuantFormat
    layout: dict[str, int]  # the bytes of each part of a block, in the file's order
    convert: Callable[[Fields], Fields] = lambda parts: {}  # the fields that are stored otherwise

    @property
    def block_bytes(self) -> int:
        return sum(self.layout.values())


def _words(part: Tensor) -> tuple[Tensor, ...]:
    """Return a part's 32-bit words, in which one operation handles four bytes."""
    return part.clone(memory_format=torch.contiguous_format).view(torch.int32).unbind(2)


def _bytes(*words: Tensor) -> Tensor:
    return torch.stack(words, 2).view(torch.uint8)


NIBBLES, BITS_4_AND_5 = 0x0F0F0F0F, 0x30303030


def _negated_min(parts: Fields) -> Fields:
    """Q4_1 and Q5_1 add their min, where the K-quants subtract it."""
    return {"min": parts["min"] ^ parts["min"].new_tensor([0, 0x80])}


def _fifth_bits(parts: Fields) -> Fields:
    """Q5_0 and Q5_1 keep their high bits in order, and the kernels need runs of four."""
    byte, bit = torch.arange(256)[:, None], torch.arange(8)
    spread = ((byte >> bit & 1) << bit % 4 * 8 + bit // 4).sum(1).int().to(parts["high"].device)
    a, b, c, d = (spread[x.int()] for x in parts["high"].unbind(2))
    return {"high": _bytes(a | b << 2 | c << 4 | d << 6)}


def _q3_k_scales(parts: Fields) -> Fields:
    """Sixteen sub-scales of 6 bits: two words of low nibbles, then one of high bits."""
    first, second, top = _words(parts["packed_scales"])
    lows = first, second, first >> 4, second >> 4
    words = (low & NIBBLES | top >> 2 * n << 4 & BITS_4_AND_5 for n, low in enumerate(lows))
    return {"sub_scales": _bytes(*words) - 32}


def _q4_k_scales(parts: Fields) -> Fields:
    """Eight sub-scales and sub-mins of 6 bits.

    The first four of each fill the low bits of a word. The other four have their low nibbles in
    the third word, and their high bits at the top of the first two.
    """
    scales, mins, nibbles = _words(parts["packed_scales"])
    return {
        name: _bytes(word & 0x3F3F3F3F, low & NIBBLES | word >> 2 & BITS_4_AND_5)
        for name, word, low in (("sub_scales", scales, nibbles), ("sub_mins", mins, nibbles >> 4))
    }


def _iq4_xs_scales(parts: Fields) -> Fields:
    """Eight sub-scales of 6 bits, whose low and high bits each stand in order."""
    index = torch.arange(8, device=parts["low_scales"].device)
    low, high = (
        parts[name][..., byte] >> shift.byte() & (1 << plane.bits) - 1
        for name, plane in (("low_scales", Plane(4, 1)), ("high_scales", Plane(2, 1)))
        for byte, shift in [plane.place(index)]
    )
    return {"sub_scales": (low | high << 4) - 32}


IQ4_VALUES = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
# Twice the values of E2M1, which makes them integers.
FP4_VALUES = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

GGUF_TYPES = {
    "Q4_0": GgufType(QuantFormat(Plane(4, 16)), {"scale": 2, "low": 16}),
    "Q4_1": GgufType(
        QuantFormat(Plane(4, 16), offset="min"), {"scale": 2, "min": 2, "low": 16}, _negated_min
    ),
    "Q5_0": GgufType(
        QuantFormat(Plane(4, 16), Plane(1)), {"scale": 2, "high": 4, "low": 16}, _fifth_bits
    ),
    "Q5_1": GgufType(
        QuantFormat(Plane(4, 16), Plane(1), offset="min"),
        {"scale": 2, "min": 2, "high": 4, "low": 16},
        lambda parts: _negated_min(parts) | _fifth_bits(parts),
    ),
    "Q8_0": GgufType(QuantFormat(Plane(8)), {"scale": 2, "low": 32}),
    "Q2_K": GgufType(
        QuantFormat(Plane(2, 32), block=256, sub_block=16, offset="min", sub_scale_bits=4),
        {"sub_scales": 16, "low": 64, "scale": 2, "min": 2},
    ),
    "Q3_K": GgufType(
        QuantFormat(Plane(2, 32), Plane(1, 32), block=256, sub_block=16, sub_scale_bits=8),
        {"high": 32, "low": 64, "packed_scales": 12, "scale": 2},
        _q3_k_scales,
    ),
    "Q4_K": GgufType(
        QuantFormat(Plane(4, 32), block=256, offset="min", sub_scale_bits=8),
        {"scale": 2, "min": 2, "packed_scales": 12, "low": 128},
        _q4_k_scales,
    ),
    "Q5_K": GgufType(
        QuantFormat(Plane(4, 32), Plane(1, 32), block=256, offset="min", sub_scale_bits=8),
        {"scale": 2, "min": 2, "packed_scales": 12, "high": 32, "low": 128},
        _q4_k_scales,
    ),
    "Q6_K": GgufType(
        QuantFormat(Plane(4, 64), Plane(2, 32), block=256, sub_block=16, sub_scale_bits=8),
        {"low": 128, "high": 64, "sub_scales": 16, "scale": 2},
    ),
    "IQ4_NL": GgufType(QuantFormat(Plane(4, 16), codebook=IQ4_VALUES), {"scale": 2, "low": 16}),
    "IQ4_XS": GgufType(
        QuantFormat(Plane(4, 16), block=256, sub_scale_bits=8, codebook=IQ4_VALUES),
        {"scale": 2, "high_scales": 2, "low_scales": 4, "low": 128},
        _iq4_xs_scales,
    ),
    "MXFP4": GgufType(
        QuantFormat(Plane(4, 16), scale_dtype=torch.uint8, codebook=FP4_VALUES),
        {"scale": 1, "low": 16},
    ),
}

# The planes of plain integer quants, as AWQ, GPTQ and compressed-tensors have them, by their bits.
INTEGER_PLANES: dict[int, tuple[Plane, Plane | None]] = {
    2: (Plane(2), None),
    3: (Plane(2), Plane(1)),
    4: (Plane(4), None),
    5: (Plane(4), Plane(1)),
    8: (Plane(8), None),
}
