"""Moving keys, and expanding quantized KV. A program takes one token of one head of one layer."""

import triton
import triton.language as tl


@triton.jit
def _partner(d, half):
    """The channel that turns with `d`, the pair's number, and the sign of its sine."""
    return (
        tl.where(d < half, d + half, d - half),
        d % tl.maximum(half, 1),
        tl.where(d < half, -1, 1),
    )


@triton.jit
def move(pool, source, target, cos, sin, kv_heads, slots, width, half, WIDTH: tl.constexpr):
    token, plane, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    old = pool + (plane * slots + tl.load(source + token)) * width
    other, pair, sign = _partner(d, half)
    turns = d < 2 * half * (1 - plane // kv_heads % 2)  # values do not
    x = tl.load(old + d, d < width, 0.0).to(tl.float32) * tl.load(
        cos + token * half + pair, turns, 1.0
    )
    y = tl.load(old + other, turns, 0.0).to(tl.float32) * tl.load(
        sin + token * half + pair, turns, 0.0
    )
    tl.store(pool + (plane * slots + tl.load(target + token)) * width + d, x + sign * y, d < width)


@triton.jit
def _half(data, at, mask):
    """By its bytes, since it may lie at any address."""
    low, high = tl.load(data + 2 * at, mask, 0), tl.load(data + 2 * at + 1, mask, 0)
    return (low.to(tl.uint16) | high.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _value(data, groups, group, at, mask, BITS: tl.constexpr):
    """`data` is each group's least value, then each group's step, then the codes."""
    code = tl.load(data + 4 * groups + at * BITS // 8, mask, 0).to(tl.int32)
    code = code >> (at * BITS % 8).to(tl.int32) & (1 << BITS) - 1
    return code.to(tl.float32) * _half(data, groups + group, mask) + _half(data, group, mask)


@triton.jit
def dequantize(
    keys, values, cos, sin, out, kv_heads, tokens, width, half,
    BITS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The format is that of `kv/codec.py`. `cos` and `sin` are [layers, tokens, half]."""
    token, plane, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    planes, layer, at = tl.num_programs(1), plane // kv_heads, (plane * tokens + token) * width
    other, pair, sign = _partner(d, half)
    turns, angle = d < 2 * half, (layer * tokens + token) * half + pair

    runs = tl.cdiv(tokens, GROUP)
    groups, first = planes * runs * width, (plane * runs + token // GROUP) * width
    x = _value(keys, groups, first + d, at + d, d < width, BITS) * tl.load(cos + angle, turns, 1.0)
    y = _value(keys, groups, first + other, at + other, turns, BITS) * tl.load(
        sin + angle, turns, 0.0
    )
    out += ((plane + layer * kv_heads) * tokens + token) * width + d
    tl.store(out, x + sign * y, d < width)

    runs = tl.cdiv(width, GROUP)
    groups, first = planes * tokens * runs, (plane * tokens + token) * runs
    x = _value(values, groups, first + d // GROUP, at + d, d < width, BITS)
    tl.store(out + kv_heads * tokens * width, x, d < width)
