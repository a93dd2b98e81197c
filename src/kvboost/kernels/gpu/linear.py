"""Matrix products that cuBLAS cannot do: with packed weights, and with a matrix for each expert."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvboost.kernels.devices import upload
from kvboost.kernels.formats import GROUP, Plane, QuantFormat
from kvboost.kernels.gpu.launch import DTYPES, PROGRAMS, cdiv, find_tile, launch, num_tiles
from kvboost.kernels.reference import Matrix, MatrixGroups

PACKED_DTYPE = torch.bfloat16  # in which quantized weights are multiplied
MAX_PACKED_ROWS = 256  # for more, the weights are dequantized once and given to cuBLAS
DEQUANTIZED_WEIGHTS = 1 << 26  # the most that are expanded at a time
STEP = 64  # inputs that a program multiplies at a time
MAX_INPUT_SPLITS = 16
ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class _Packing:
    """A `QuantFormat` as constants of a kernel."""

    block: int
    sub_block: int
    block_bytes: int
    scale_dtype: Any
    sub_scale_bits: int
    low_bits: int
    low_run: int
    high_bits: int
    high_run: int
    # The byte at which each field starts in a block, or 0 if the format lacks it.
    min: int
    zero: int
    sub_scales: int
    sub_mins: int
    high: int
    low: int


@dataclass(frozen=True)
class GroupTable:
    """Where a kernel finds the matrices of a `MatrixGroups`."""

    first: Matrix
    offsets: Tensor  # [matrices]: from the first one's weights, in units of ALIGNMENT
    biases: Tensor | None  # [matrices, outputs]

    @classmethod
    def of(cls, groups: MatrixGroups) -> "GroupTable | None":
        """Return the table, or None if the matrices cannot share one product."""
        matrices, first = groups.matrices, groups.matrices[0]
        addresses = [x.weight.data_ptr() for x in matrices]
        kinds = {
            (x.quant_format, x.weight.dtype, x.weight.shape, x.weight.stride(), x.bias is None)
            for x in matrices
        }
        if len(kinds) > 1 or any(address % ALIGNMENT for address in addresses):
            return None
        offsets = [(address - addresses[0]) // ALIGNMENT for address in addresses]
        biases = [x.bias for x in matrices if x.bias is not None]
        on_device = upload(offsets, first.weight.device, "int64")
        return cls(first, on_device, torch.stack(biases) if biases else None)


def input_dtype(matrix: Matrix) -> torch.dtype:
    return PACKED_DTYPE if matrix.quant_format else matrix.weight.dtype


def product(x: Tensor, matrix: Matrix) -> Tensor:  # [rows, inputs] to [rows, outputs]
    """Multiply by a matrix. The result is in the weights' dtype, or float32 if they are packed."""
    x = x.to(input_dtype(matrix))
    if not matrix.quant_format:
        return functional.linear(x, matrix.weight, matrix.bias)
    if len(x) > MAX_PACKED_ROWS:
        return _dequantized_product(x, matrix, matrix.quant_format)
    rows, tile = len(x), 16 if len(x) <= 16 else 64
    tiles = cdiv(rows, tile)
    # A decode step has too few tiles to fill the GPU, so it divides the inputs too.
    splits = 2 * PROGRAMS // max(1, tiles * len(matrix.weight))
    splits = max(1, min(splits, MAX_INPUT_SPLITS, matrix.inputs // (4 * STEP)))
    out = x.new_empty((splits, rows, matrix.outputs), dtype=torch.float32)
    if rows:
        _multiply(x, matrix, matrix.bias, None, None, out, tiles, tile)
    return out.sum(0) if splits > 1 else out[0]


def grouped_product(x: Tensor, starts: Tensor, table: GroupTable) -> Tensor:  # [rows, inputs]
    """Multiply the rows from `starts[n]` to `starts[n + 1]` by matrix `n`, for every `n`.

    The result is float32. Its rows past the last start are left unwritten.
    """
    matrix, tile = table.first, 16 if len(x) <= MAX_PACKED_ROWS else 64
    out = x.new_empty((1, len(x), matrix.outputs), dtype=torch.float32)
    tiles = num_tiles(len(x), len(table.offsets), tile)
    _multiply(
        x.to(input_dtype(matrix)), matrix, table.biases, starts, table.offsets, out, tiles, tile
    )
    return out[0]


def _multiply(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None,
    starts: Tensor | None,
    offsets: Tensor | None,
    out: Tensor,  # [splits, rows, outputs]
    tiles: int,
    tile: int,
) -> None:
    weight, quant = matrix.weight, matrix.quant_format
    launch(
        _product,
        (tiles, cdiv(matrix.outputs, GROUP), len(out)),
        *(x.contiguous(), weight, quant and _codebook(quant.codebook, x.device), bias, out),
        *(starts, offsets, 0 if offsets is None else len(offsets), len(x)),
        *(matrix.inputs, matrix.outputs, *((0, 0) if quant else weight.stride())),
        *(quant and _packing(quant), ALIGNMENT // weight.itemsize, tile, STEP, GROUP),
        warps=4 if tile == 16 else 8,
    )


def _dequantized_product(x: Tensor, matrix: Matrix, quant: QuantFormat) -> Tensor:
    inputs, outputs = matrix.inputs, []
    for strip in matrix.weight.split(max(1, DEQUANTIZED_WEIGHTS // (GROUP * inputs))):
        weight = x.new_empty((inputs, len(strip) * GROUP))
        arguments = _codebook(quant.codebook, x.device), weight, inputs, _packing(quant)
        launch(_dequantize, (cdiv(inputs, STEP), len(strip)), strip, *arguments, STEP, GROUP)
        outputs.append(x @ weight)
    out = (torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0])[:, : matrix.outputs]
    return out.float() if matrix.bias is None else out + matrix.bias


@cache
def _packing(quant: QuantFormat) -> _Packing:
    names = "min", "zero", "sub_scales", "sub_mins", "high", "low"
    starts = {name: quant.fields[name].start if name in quant.fields else 0 for name in names}
    sizes = quant.block, quant.sub_block, quant.block_bytes
    scales = DTYPES[quant.scale_dtype], quant.sub_scale_bits
    return _Packing(*sizes, *scales, *quant.low, *(quant.high or Plane(0)), **starts)


@cache
def _codebook(values: tuple[int, ...], device: torch.device) -> Tensor | None:
    return upload(values, device, "int32") if values else None


@triton.jit
def _quants(plane, index, column, BITS: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr):
    """Load one plane's bits of the four quants from each `index` on, which share a word."""
    run = index // RUN
    byte, shift = run // (8 // BITS) * RUN + index % RUN, run % (8 // BITS) * BITS
    words = tl.load(plane.to(tl.pointer_type(tl.int32)) + byte // 4 * GROUP + column) >> shift
    return words[:, None, :] >> 8 * tl.arange(0, 4)[None, :, None] & (1 << BITS) - 1


@triton.jit
def _unpacked(
    packed, codebook, first, inputs, F: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr
):
    """Decode this program's outputs, for the inputs from `first` on: [STEP, GROUP].

    Inputs past the last one repeat it. The reference is `Quantized.dequantize`.
    """
    column = tl.arange(0, GROUP)[None, :]
    at = tl.minimum(first + 4 * tl.arange(0, STEP // 4), inputs - 4)[:, None]
    packed += tl.program_id(1).to(tl.int64) * (inputs // F.block) * F.block_bytes
    block, index = packed + at // F.block * F.block_bytes, at % F.block

    values = _quants(block + F.low, index, column, F.low_bits, F.low_run, GROUP)
    if F.high:
        values |= (
            _quants(block + F.high, index, column, F.high_bits, F.high_run, GROUP) << F.low_bits
        )
    if F.low_bits == 8:
        values ^= 0x80
    if codebook is not None:
        values = tl.load(codebook + values)
    elif F.zero:
        values -= tl.load(block + F.zero + column).to(tl.int32)[:, None, :]
    elif not F.min:
        values -= 1 << F.low_bits + F.high_bits - 1

    scale = tl.load(block.to(tl.pointer_type(F.scale_dtype)) + column).to(tl.float32)
    if F.scale_dtype == tl.uint8:
        scale = tl.exp2(scale - 128)
    sub_block = index // F.sub_block * GROUP + column
    if F.sub_scale_bits:
        sub_scale = tl.load(block + F.sub_scales + sub_block)
        if F.sub_scale_bits == 4:
            scale *= (sub_scale & 15).to(tl.float32)
        else:
            scale *= sub_scale.to(tl.int8, bitcast=True).to(tl.float32)
    weights = values.to(tl.float32) * scale[:, None, :]
    if F.min:
        minimum = tl.load((block + F.min).to(tl.pointer_type(tl.float16)) + column).to(tl.float32)
        if F.sub_mins:
            minimum *= tl.load(block + F.sub_mins + sub_block).to(tl.float32)
        elif F.sub_scale_bits:
            minimum *= (sub_scale >> 4).to(tl.float32)
        weights -= minimum[:, None, :]
    return tl.reshape(weights, [STEP, GROUP])


@triton.jit
def _dequantize(
    packed, codebook, out, inputs, F: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr
):
    first = tl.program_id(0) * STEP
    k, column = first + tl.arange(0, STEP)[:, None], tl.arange(0, GROUP)[None, :]
    at = (k * tl.num_programs(1) + tl.program_id(1)) * GROUP + column
    tl.store(out + at, _unpacked(packed, codebook, first, inputs, F, STEP, GROUP), k < inputs)


@triton.jit(do_not_specialize=["matrices", "rows"])
def _product(
    x, weight, codebook, bias, out, starts, offsets, matrices, rows,
    inputs, outputs, output_stride, input_stride,
    F: tl.constexpr, OFFSET_UNIT: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Compute one tile of rows and outputs, over one split of the inputs. Floats have no `F`."""
    if starts is None:
        matrix, first = 0, tl.program_id(0) * ROWS
        count = rows - first
    else:
        matrix, first, count = find_tile(starts, matrices, 1, ROWS)
        weight += tl.load(offsets + matrix) * OFFSET_UNIT
    if count <= 0:
        return
    row, is_row = (first + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, ROWS) < count
    column, split = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[None, :], tl.program_id(2)
    total = tl.zeros([ROWS, GROUP], tl.float32)
    for start in range(split * STEP, inputs, tl.num_programs(2) * STEP):
        k = start + tl.arange(0, STEP)
        a = tl.load(
            x + row[:, None] * inputs + k[None, :], is_row[:, None] & (k < inputs)[None, :], 0.0
        )
        if F is None:
            at = k[:, None] * input_stride + column * output_stride
            b = tl.load(weight + at, (k < inputs)[:, None] & (column < outputs), 0.0)
        else:
            b = _unpacked(weight, codebook, start, inputs, F, STEP, GROUP).to(a.dtype)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        biases = tl.load(bias + matrix * outputs + column, column < outputs, 0.0)
        total += biases.to(tl.float32) * (split == 0).to(tl.float32)
    out += (split * rows + row[:, None]) * outputs + column
    tl.store(out, total, is_row[:, None] & (column < outputs))
