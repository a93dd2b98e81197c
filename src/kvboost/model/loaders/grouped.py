"""Linear layers as GPTQ, compressed-tensors and FP8 checkpoints store them: quants and scales."""

from math import gcd

import torch
from torch import Tensor
from torch.nn import functional

from kvboost.kernels import Quantized
from kvboost.model.layers.weights import QuantizedModule

Shape = tuple[int, int]  # outputs, inputs


class GroupedLinear(QuantizedModule):
    """A matrix in which each tile of weights shares a scale. The last tiles may be cut short."""

    quants: Tensor
    scales: Tensor  # [tiles of outputs, tiles of inputs]

    def __init__(self, shape: Shape, tile: Shape, **stored: Tensor | None) -> None:
        super().__init__(shape, **stored)
        self.tile = tile
        if self.scales.shape != grid_of(shape, tile):
            scales = tuple(self.scales.shape)
            raise ValueError(f"{scales} scales do not fit {shape} weights in groups of {tile}")

    def spread(self, grid: Tensor, outputs: slice) -> Tensor:  # [outputs, groups]
        """Return a value of each tile for these rows, in groups that all have one length."""
        (height, width), inputs = self.tile, self.shape[1]
        group = gcd(width, inputs)
        rows = torch.arange(outputs.start, outputs.stop, device=grid.device) // height
        return grid[rows].repeat_interleave(width // group, 1)[:, : inputs // group]


class IntegerLinear(GroupedLinear):
    """Integer quants: int8 of [outputs, inputs], or unsigned and packed into int32 words.

    The words of an output are a row of `quants`, or a column if it is `transposed`.
    """

    zeros: Tensor | None  # like the scales, and unsigned; None if all are the middle of the range
    order: Tensor | None  # the inputs, sorted by group; None if groups are consecutive

    def __init__(
        self,
        shape: Shape,
        tile: Shape,
        bits: int,
        quants: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        groups: Tensor | None,  # [inputs], the group of each
        transposed: bool = False,
    ) -> None:
        if zeros is not None and zeros.shape != scales.shape:
            raise ValueError("its zero points and its scales differ in shape")
        if zeros is not None and bool((zeros == 1 << bits - 1).all()):
            zeros = None
        order = None if groups is None else _order_of(groups, shape[1], tile[1])
        super().__init__(shape, tile, quants=quants, scales=scales, zeros=zeros, order=order)
        self.bits, self.transposed = bits, transposed

    @property
    def input_order(self) -> Tensor | None:
        return self.order

    def quantized(self, outputs: slice) -> Quantized:
        rows = self.quants[:, outputs].T if self.transposed else self.quants[outputs]
        is_packed = rows.dtype == torch.int32
        quants = unpack_words(rows, self.bits) if is_packed else rows.view(torch.uint8) ^ 0x80
        if self.order is not None:
            quants = quants[:, self.order]
        zeros = None if self.zeros is None else self.spread(self.zeros, outputs)
        return Quantized.from_integers(quants, self.bits, self.spread(self.scales, outputs), zeros)


class Fp8Linear(GroupedLinear):
    """FP8 weights. They are held as bytes, so that no conversion of a model's dtype widens them."""

    def __init__(self, tile: Shape, weight: Tensor, scales: Tensor) -> None:
        shape = len(weight), weight.shape[1]
        if scales.dtype == torch.uint8:  # exponents
            scales = scales.view(torch.float8_e8m0fnu)
        super().__init__(shape, tile, quants=weight.view(torch.uint8), scales=scales.float())
        self.fp8 = weight.dtype

    def quantized(self, outputs: slice) -> Quantized:
        weight = self.quants[outputs].view(self.fp8)
        return Quantized.from_fp8(weight, self.spread(self.scales, outputs))


class Fp4Linear(GroupedLinear):
    """E2M1 weights, two to a byte with the first in the low bits: MXFP4 or NVFP4."""

    divisor: Tensor | None  # of all scales, in NVFP4

    def __init__(self, quants: Tensor, scales: Tensor, divisor: Tensor | None = None) -> None:
        shape = len(quants), 2 * quants.shape[1]
        if quants.dtype != torch.uint8 or (divisor is None) != (scales.dtype == torch.uint8):
            raise ValueError("it is neither MXFP4 nor NVFP4")
        tile = 1, 32 if divisor is None else 16
        super().__init__(shape, tile, quants=quants, scales=scales, divisor=divisor)

    def quantized(self, outputs: slice) -> Quantized:
        pairs, scales = self.quants[outputs], self.scales[outputs]
        if self.divisor is not None:
            scales = scales.float() / self.divisor.float().view(())
        return Quantized.from_fp4(torch.stack([pairs & 15, pairs >> 4], 2).flatten(1), scales)


def grid_of(shape: Shape, tile: Shape) -> Shape:
    """Return how many tiles cover a matrix, in each dimension."""
    return -(-shape[0] // tile[0]), -(-shape[1] // tile[1])


def as_grid(x: Tensor) -> Tensor:
    """Give two dimensions to the scales or zero points of a whole matrix, or of each output."""
    return x if x.ndim == 2 else x.reshape(-1, 1)


def tile_of(shape: Shape, scales: Tensor, stated: list[Shape]) -> Shape:
    """Return the tile that has one scale: the matrix, a row, or one that the config states."""
    for tile in (shape, (1, shape[1]), *stated):
        if grid_of(shape, tile) == scales.shape:
            return tile
    raise ValueError(f"{tuple(scales.shape)} scales fit no stated grouping of {shape} weights")


def unpack_words(words: Tensor, bits: int) -> Tensor:  # [rows, words] to [rows, quants] of uint8
    """Read each row of int32 words as one little-endian stream of quants."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, 2).flatten(1)
    starts = torch.arange(0, 8 * data.shape[1] - bits + 1, bits, device=words.device)
    padded = functional.pad(data, (0, 1)).int()
    pairs = padded[:, starts // 8] | padded[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).int() & (1 << bits) - 1).byte()


def _order_of(groups: Tensor, inputs: int, group_size: int) -> Tensor | None:
    """Return the order of inputs that makes each group consecutive, or None if they already are."""
    in_order, order = groups.long().sort(stable=True)
    if not torch.equal(in_order, torch.arange(inputs) // group_size):
        raise ValueError(f"its g_idx does not put {group_size} inputs in each group")
    return None if torch.equal(in_order, groups.long()) else order
