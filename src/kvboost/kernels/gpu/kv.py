"""Kernels that move and dequantize KV. Each program takes one token of one head of one layer."""

import triton
import triton.language as tl


@triton.jit
def _partner(d, half):
    """Return the channel that RoPE pairs with `d`, the index of the pair, and its sine's sign."""
    return (
        tl.where(d < half, d + half, d - half),
        d % tl.maximum(half, 1),
        tl.where(d < half, -1, 1),
    )


@triton.jit
def move(pool, source, target, cos, sin, kv_heads, slots, head_dim, half, HEAD_DIM: tl.constexpr):
    token, plane, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    old = pool + (plane * slots + tl.load(source + token)) * head_dim
    other, pair, sign = _partner(d, half)
    rotates = d < 2 * half * (1 - plane // kv_heads % 2)  # values are not rotated
    x = tl.load(old + d, d < head_dim, 0.0).to(tl.float32) * tl.load(
        cos + token * half + pair, rotates, 1.0
    )
    y = tl.load(old + other, rotates, 0.0).to(tl.float32) * tl.load(
        sin + token * half + pair, rotates, 0.0
    )
    tl.store(
        pool + (plane * slots + tl.load(target + token)) * head_dim + d, x + sign * y, d < head_dim
    )


@triton.jit
def _load_float16(data, at, mask):
    """Load a float16 byte by byte, because its address may be unaligned."""
    low, high = tl.load(data + 2 * at, mask, 0), tl.load(data + 2 * at + 1, mask, 0)
    return (low.to(tl.uint16) | high.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _dequantized(data, groups, group, at, mask, BITS: tl.constexpr):
    """Decode one value. `data` holds each group's minimum, each group's step, then the quants."""
    quant = tl.load(data + 4 * groups + at * BITS // 8, mask, 0).to(tl.int32)
    quant = quant >> (at * BITS % 8).to(tl.int32) & (1 << BITS) - 1
    return quant.to(tl.float32) * _load_float16(data, groups + group, mask) + _load_float16(
        data, group, mask
    )


@triton.jit
def dequantize(
    keys, values, cos, sin, out, kv_heads, tokens, head_dim, half,
    BITS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Decode the format of `cache/store/codec.py`. `cos` and `sin` are [layers, tokens, half]."""
    token, plane, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    planes, layer, at = tl.num_programs(1), plane // kv_heads, (plane * tokens + token) * head_dim
    other, pair, sign = _partner(d, half)
    rotates, angle = d < 2 * half, (layer * tokens + token) * half + pair

    runs = tl.cdiv(tokens, GROUP)
    groups, first = planes * runs * head_dim, (plane * runs + token // GROUP) * head_dim
    x = _dequantized(keys, groups, first + d, at + d, d < head_dim, BITS) * tl.load(
        cos + angle, rotates, 1.0
    )
    y = _dequantized(keys, groups, first + other, at + other, rotates, BITS) * tl.load(
        sin + angle, rotates, 0.0
    )
    out += ((plane + layer * kv_heads) * tokens + token) * head_dim + d
    tl.store(out, x + sign * y, d < head_dim)

    runs = tl.cdiv(head_dim, GROUP)
    groups, first = planes * tokens * runs, (plane * tokens + token) * runs
    x = _dequantized(values, groups, first + d // GROUP, at + d, d < head_dim, BITS)
    tl.store(out + kv_heads * tokens * head_dim, x, d < head_dim)
