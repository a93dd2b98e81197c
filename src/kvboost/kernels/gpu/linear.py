"""Matrix multiplication with quantized weights, in the layout of `kernels/quantized.py`."""

import triton
import triton.language as tl


@triton.jit
def linear(
    x, halves, words, out, rows, inputs, outputs,
    ROWS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    BITS: tl.constexpr, ZEROS: tl.constexpr,
):  # fmt: skip
    """Multiply `x` by packed weights. `halves` and `words` view them as 16 and as 32 bits."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column, k = tl.arange(0, GROUP)[None, :], tl.arange(0, BLOCK)
    header, blocks = GROUP // 2 * (1 + ZEROS), inputs // BLOCK  # in words, as is `size`
    size = header + GROUP * BLOCK * BITS // 32
    word, inside = k // (32 // BITS), k % (32 // BITS)
    shift = (inside // 2 * BITS + inside % 2 * 16)[:, None]
    total = tl.zeros([ROWS, GROUP], tl.float32)
    for block in range(blocks):
        at = (tl.program_id(1).to(tl.int64) * blocks + block) * size
        quants = (
            tl.load(words + at + header + word[:, None] * GROUP + column) >> shift & (1 << BITS) - 1
        )
        if ZEROS:
            quants -= tl.load(halves + 2 * at + GROUP + column).to(tl.int32)
        else:
            quants -= 1 << BITS - 1
        scale = tl.load(halves + 2 * at + column).to(tl.float16, bitcast=True).to(tl.float32)
        activations = tl.load(x + row * inputs + block * BLOCK + k[None, :], row < rows, 0.0)
        total += tl.dot(activations, quants.to(tl.float32)) * scale
    column += tl.program_id(1) * GROUP
    tl.store(out + row * outputs + column, total, (row < rows) & (column < outputs))
