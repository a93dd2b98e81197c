"""Quantized weight matrices: how checkpoints make them, their reference decoder, and packing."""

from dataclasses import dataclass, replace
from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from kvboost.kernels.formats import (
    FP4_VALUES,
    GGUF_TYPES,
    GROUP,
    INTEGER_PLANES,
    SCALE_DTYPES,
    Fields,
    Plane,
    QuantFormat,
)

LONGEST_BLOCK = 256  # as CHUNK in csrc/kernels.h


@dataclass(frozen=True)
class Quantized:
    """A quantized weight matrix before packing. Its fields may be views of a mapped file.

    The constructors raise `ValueError` for weights that no format can hold. To learn the format of
    a matrix cheaply, construct its first row.
    """

    quant_format: QuantFormat
    fields: Fields

    def __post_init__(self) -> None:
        for name, field in self.quant_format.fields.items():
            shape = *self.fields["low"].shape[:2], field.length * field.dtype.itemsize
            if self.fields[name].shape != shape:
                raise ValueError(f"the {name} of {self.shape} quantized weights is not {shape}")
        if self.shape[1] % 32:
            raise ValueError(f"{self.shape[1]} quantized inputs are not a multiple of 32")

    @property
    def shape(self) -> tuple[int, int]:  # outputs, inputs
        outputs, blocks, _ = self.fields["low"].shape
        return outputs, blocks * self.quant_format.block

    @classmethod
    def from_gguf(cls, type_name: str, blocks: Tensor) -> "Quantized":
        """Read the blocks of a GGUF tensor: [outputs, blocks, bytes] of uint8."""
        quant_format, layout, convert = GGUF_TYPES[type_name]
        parts = dict(zip(layout, blocks.split(list(layout.values()), 2), strict=True))
        parts |= convert(parts)
        return cls(quant_format, {name: parts[name] for name in quant_format.fields})

    @classmethod
    def from_integers(
        cls, quants: Tensor, bits: int, scales: Tensor, zeros: Tensor | None = None
    ) -> "Quantized":
        """Hold the weights `scales * (quants - zeros)` exactly.

        `quants` is [outputs, inputs] and unsigned. `scales` and `zeros` are [outputs, groups], for
        groups of consecutive inputs. Without `zeros`, the zero point is `2 ** (bits - 1)`.
        """
        if bits not in INTEGER_PLANES:
            raise ValueError(f"quants of {bits} bits are not supported")
        if not scales.is_floating_point() or scales.dtype not in SCALE_DTYPES:
            scales = scales.float()
        quant_format = QuantFormat(*INTEGER_PLANES[bits], offset=None if zeros is None else "zero")
        quants = quants.byte() ^ 0x80 if bits == 8 else quants.byte()
        return cls._from_groups(quant_format, quants, scales, zeros)

    @classmethod
    def from_fp4(cls, codes: Tensor, scales: Tensor) -> "Quantized":
        """Hold E2M1 weights exactly, given as one code from 0 to 15 for each: [outputs, inputs].

        `scales` is [outputs, groups]: floats, or for MXFP4 their E8M0 exponents as uint8.
        """
        # The codebook is doubled, and the format already halves a scale that is an exponent.
        scales = scales if scales.dtype == torch.uint8 else scales.float() / 2
        return cls._from_groups(QuantFormat(Plane(4), codebook=FP4_VALUES), codes.byte(), scales)

    @classmethod
    def from_fp8(cls, weight: Tensor, scales: Tensor) -> "Quantized":
        """Round FP8 weights, times `scales` of [outputs, groups], to int8 in blocks of 32.

        CPUs have no FP8 product. The rounding error is about a fifth of that of FP8 itself.
        """
        outputs, inputs = weight.shape
        if inputs % 32 or inputs % scales.shape[1]:
            raise ValueError(f"{inputs} inputs are not a multiple of 32 and of the group size")
        groups = weight.float().view(outputs, scales.shape[1], -1).mul_(scales.float()[..., None])
        blocks = groups.view(outputs, -1, 32)
        steps = (blocks.abs().amax(2) / 127).clamp_(min=1e-30).bfloat16()
        quants = blocks.div_(steps[..., None]).round_().clamp_(-127, 127).add_(128)
        return cls.from_integers(quants.view(outputs, inputs), 8, steps)

    @classmethod
    def _from_groups(
        cls, quant_format: QuantFormat, quants: Tensor, scales: Tensor, zeros: Tensor | None = None
    ) -> "Quantized":
        outputs, inputs = quants.shape
        group, rest = divmod(inputs, scales.shape[1])
        block, low, high = gcd(group, LONGEST_BLOCK), quant_format.low, quant_format.high
        if rest or block % (shortest := 32 if high else 16):
            groups = f"{scales.shape[1]} groups of {inputs} inputs"
            raise ValueError(f"{groups} are not each a multiple of {shortest}")
        quants = quants.reshape(outputs, -1, block)
        fields = {"low": _plane_of(quants, low)}
        if high:
            fields["high"] = _plane_of(quants >> low.bits, high)
        for name, x in (("scale", scales), ("zero", None if zeros is None else zeros.byte())):
            if x is not None:
                repeated = x.repeat_interleave(group // block, 1).flatten()
                fields[name] = repeated.view(torch.uint8).view(outputs, inputs // block, -1)
        sizes = {"block": block, "sub_block": min(block, 32), "scale_dtype": scales.dtype}
        return cls(replace(quant_format, **sizes), fields)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Quantized":
        return Quantized(self.quant_format, {n: x.to(device) for n, x in self.fields.items()})

    def dequantize(self) -> Tensor:  # [outputs, inputs], float32
        """Return the weights. This is the reference decoder of every format."""
        quant_format, scale = self.quant_format, self._typed("scale")
        if scale.dtype == torch.uint8:
            scale = (scale.double() - 128).exp2()
        scale, minimum = scale.float(), None
        if quant_format.offset == "min":
            minimum = self._typed("min").float()
        if quant_format.sub_scale_bits == 4 and minimum is not None:
            both = self.fields["sub_scales"]
            scale, minimum = scale * (both & 15), minimum * (both >> 4)
        elif quant_format.sub_scale_bits:
            scale = scale * self._typed("sub_scales")
            minimum = None if minimum is None else minimum * self._typed("sub_mins")
        weights = torch.unflatten(self._values(), 2, (scale.shape[2], -1)).mul_(scale[..., None])
        return (weights if minimum is None else weights.sub_(minimum[..., None])).flatten(1)

    def _values(self) -> Tensor:  # [outputs, blocks, block], float32
        quant_format = self.quant_format
        quants = _quants_of(self.fields["low"], quant_format.low)
        if quant_format.high:
            quants |= _quants_of(self.fields["high"], quant_format.high) << quant_format.low.bits
        if quant_format.codebook:
            codebook = torch.tensor(quant_format.codebook, dtype=torch.float32)
            return codebook.to(quants.device)[quants.int()]
        values = (quants ^ 0x80 if quant_format.bits == 8 else quants).float()
        if quant_format.offset == "min":
            return values
        return values.sub_(self.fields["zero"] if quant_format.offset else quant_format.middle)

    def _typed(self, name: str) -> Tensor:
        """Return a field in its own dtype, without a copy if it is aligned."""
        x, dtype = self.fields[name], self.quant_format.fields[name].dtype
        if any(step % dtype.itemsize for step in (x.storage_offset(), *x.stride()[:2])):
            x = x.clone(memory_format=torch.contiguous_format)
        return x.view(dtype)

    def pack(self, memory: Tensor | None = None) -> Tensor:  # [groups, blocks, bytes], uint8
        """Return the layout that the kernels read, in `memory` if that is given.

        It interleaves the blocks of GROUP outputs, so that a vector register holds one element of
        a field for consecutive outputs. An element of a plane is four bytes.
        """
        shape = self.quant_format.packed_shape(*self.shape)
        packed = self.fields["low"].new_empty(shape) if memory is None else memory.view(shape)
        for name, target in _packed_fields(packed, self.quant_format).items():
            x = self._typed(name)
            if padding := -len(x) % GROUP:
                x = functional.pad(x, (0, 0, 0, 0, 0, padding))
            target.copy_(torch.unflatten(x, 0, (-1, GROUP)).permute(0, 2, 3, 1))
        return packed


def unpack_rows(packed: Tensor, quant_format: QuantFormat, outputs: Tensor) -> Quantized:
    """Return the rows `outputs` of a packed matrix."""
    group, column = outputs // GROUP, outputs % GROUP
    fields = {}
    for name, x in _packed_fields(packed, quant_format).items():
        rows = x[group, :, :, column]
        size = rows.shape[2] * rows.itemsize
        fields[name] = rows.flatten().view(torch.uint8).view(*rows.shape[:2], size)
    return Quantized(quant_format, fields)


def _packed_fields(packed: Tensor, quant_format: QuantFormat) -> dict[str, Tensor]:
    """Return a view of each field of a packed matrix: [groups, blocks, length, GROUP]."""
    return {
        name: packed[..., field.start : field.end].view(field.dtype).unflatten(2, (-1, GROUP))
        for name, field in quant_format.fields.items()
    }


def _quants_of(data: Tensor, plane: Plane) -> Tensor:  # [..., bytes] to [..., quants]
    runs = torch.unflatten(data, 2, (-1, plane.run))
    mask = (1 << plane.bits) - 1
    return torch.stack([runs >> shift & mask for shift in range(0, 8, plane.bits)], 3).flatten(2)


def _plane_of(quants: Tensor, plane: Plane) -> Tensor:  # [..., quants] to [..., bytes]
    """Return the lowest bits of `quants` as a plane with runs of four, which are 32-bit words."""
    masked = (quants & (1 << plane.bits) - 1).flatten().view(quants.shape)
    runs = torch.unflatten(masked.view(torch.int32), 2, (-1, 8 // plane.bits))
    words = runs[..., 0].clone(memory_format=torch.contiguous_format)
    for run in range(1, runs.shape[3]):
        words |= runs[..., run] << run * plane.bits
    return words.view(torch.uint8)
