"""Matrix multiplication with quantized weights, in any format of `kernels/formats.py`."""

import triton
import triton.language as tl


@triton.jit
def _plane(block, index, column, GROUP: tl.constexpr, BITS: tl.constexpr, RUN: tl.constexpr):
    """Load one plane's bits of the quants `index` of a packed block: [inputs, GROUP]."""
    run = index // RUN
    byte, shift = run // (8 // BITS) * RUN + index % RUN, run % (8 // BITS) * BITS
    data = tl.load(block + (byte // 4 * GROUP + column) * 4 + byte % 4)
    return data.to(tl.int32) >> shift & (1 << BITS) - 1


@triton.jit
def linear(
    x, packed, scales, codebook, out, rows, inputs, outputs,
    ROWS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, SUB_BLOCK: tl.constexpr, BLOCK_BYTES: tl.constexpr,
    SCALE_BYTES: tl.constexpr, SUB_SCALE_BITS: tl.constexpr, CODEBOOK: tl.constexpr,
    LOW_BITS: tl.constexpr, LOW_RUN: tl.constexpr, HIGH_BITS: tl.constexpr, HIGH_RUN: tl.constexpr,
    MIN: tl.constexpr, ZERO: tl.constexpr, SUB_SCALES: tl.constexpr, SUB_MINS: tl.constexpr,
    HIGH: tl.constexpr, LOW: tl.constexpr,
):  # fmt: skip
    """Multiply `x` by packed weights, which `scales` views in the dtype of their scales.

    The last six constants are where each field starts in a block, or 0 if the format lacks it.
    """
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, k = tl.arange(0, GROUP)[None, :], tl.arange(0, SUB_BLOCK)
    total = tl.zeros([ROWS, GROUP], tl.float32)
    for step in range(inputs // SUB_BLOCK):
        first, sub_block = step * SUB_BLOCK, step % (BLOCK // SUB_BLOCK)
        at = (tl.program_id(1).to(tl.int64) * (inputs // BLOCK) + first // BLOCK) * BLOCK_BYTES
        block, index = packed + at, sub_block * SUB_BLOCK + k[:, None]

        values = _plane(block + LOW, index, column, GROUP, LOW_BITS, LOW_RUN)
        if HIGH:
            values |= _plane(block + HIGH, index, column, GROUP, HIGH_BITS, HIGH_RUN) << LOW_BITS
        if LOW_BITS == 8:
            values ^= 0x80
        if CODEBOOK:
            values = tl.load(codebook + values)
        elif ZERO:
            values -= tl.load(block + ZERO + column).to(tl.int32)
        elif not MIN:
            values -= 1 << LOW_BITS + HIGH_BITS - 1

        scale = tl.load(scales + at // SCALE_BYTES + column).to(tl.float32)
        if SCALE_BYTES == 1:
            scale = tl.exp2(scale - 128)
        if SUB_SCALE_BITS:
            sub_scale = tl.load(block + SUB_SCALES + sub_block * GROUP + column)
            if SUB_SCALE_BITS == 4:
                scale *= (sub_scale & 15).to(tl.float32)
            else:
                scale *= sub_scale.to(tl.int8, bitcast=True).to(tl.float32)

        activations = tl.load(x + row * inputs + first + k[None, :], row < rows, 0.0)
        total += tl.dot(activations, values.to(tl.float32)) * scale
        if MIN:
            minimum = tl.load(scales + (at + MIN) // 2 + column).to(tl.float32)
            if SUB_MINS:
                minimum *= tl.load(block + SUB_MINS + sub_block * GROUP + column).to(tl.float32)
            elif SUB_SCALE_BITS:
                minimum *= (sub_scale >> 4).to(tl.float32)
            total -= tl.sum(activations, 1)[:, None] * minimum
    column += tl.program_id(1) * GROUP
    tl.store(out + row * outputs + column, total, (row < rows) & (column < outputs))
