"""The kernel that decodes quantized KV. Its reference is `cache.store.codec.Codec.decode`."""

from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvboost.kernels.devices import upload
from kvboost.kernels.gpu.launch import launch, padded
from kvboost.kernels.gpu.rowwise import partner_of


def dequantize_kv(
    encoded: Sequence[Tensor],  # the bytes of the keys, and those of the values
    bits: int,
    group: int,
    angles: NDArray[np.float32],  # [layers, tokens, pairs]
    out: Tensor,  # [layers, 2, kv heads, tokens, head_dim]
) -> None:
    layers, _, kv_heads, tokens, head_dim = out.shape
    rotation = (upload(function(angles), out.device) for function in (np.cos, np.sin))
    sizes = kv_heads, tokens, head_dim, angles.shape[2], bits, group, padded(head_dim)
    launch(_dequantize_kv, (tokens, layers * kv_heads), *encoded, *rotation, out, *sizes)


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
    step, minimum = _load_float16(data, groups + group, mask), _load_float16(data, group, mask)
    return quant.to(tl.float32) * step + minimum


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["values"])
def _dequantize_kv(
    keys, values, cos, sin, out, kv_heads, tokens, head_dim, half,
    BITS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
):  # fmt: skip
    """Decode one token of one head of one layer."""
    token, plane, d = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, HEAD_DIM)
    planes, layer, at = tl.num_programs(1), plane // kv_heads, (plane * tokens + token) * head_dim
    other, sign = partner_of(d, half)
    pair = d % tl.maximum(half, 1)
    rotates, angle = d < 2 * half, (layer * tokens + token) * half + pair

    runs = tl.cdiv(tokens, GROUP)
    groups, first = planes * runs * head_dim, (plane * runs + token // GROUP) * head_dim
    x = _dequantized(keys, groups, first + d, at + d, d < head_dim, BITS)
    x *= tl.load(cos + angle, rotates, 1.0)
    y = _dequantized(keys, groups, first + other, at + other, rotates, BITS)
    y *= tl.load(sin + angle, rotates, 0.0)
    out += ((plane + layer * kv_heads) * tokens + token) * head_dim + d
    tl.store(out, x + sign * y, d < head_dim)

    runs = tl.cdiv(head_dim, GROUP)
    groups, first = planes * tokens * runs, (plane * tokens + token) * runs
    x = _dequantized(values, groups, first + d // GROUP, at + d, d < head_dim, BITS)
    tl.store(out + kv_heads * tokens * head_dim, x, d < head_dim)
