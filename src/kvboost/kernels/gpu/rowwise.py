"""The fused kernels between a layer's matrix products. They compute in float32."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.kernels.gpu.launch import cdiv, launch, padded
from kvboost.kernels.layer_parts import Norm
from kvboost.kernels.layout import Layout
from kvboost.kernels.reference import Activation

ROTATED_VALUES = 1024  # the tile size of `_rotate_and_write`
GATED_VALUES = 1024  # the tile size of `_gate`


def add_and_norm(
    x: Tensor,  # [rows, hidden], float32
    update: Tensor | None,
    update_norm: Norm | None,
    scale: float,
    norm: Norm | None,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """Return the residual `scale * (x + update_norm(update))`, and its `norm` in `dtype`.

    Without an update the residual is `x`. Without a dtype it is returned twice.
    """
    residual = x if update is None else torch.empty_like(x)
    normed = None if dtype is None else torch.empty_like(x, dtype=dtype)
    width = padded(x.shape[1])
    launch(
        _add_and_norm,
        (len(x),),
        *(x, update, *_fields(update_norm), scale, residual, *_fields(norm), normed),
        *(x.shape[1], width),
        warps=min(max(1, width // 512), 16),
    )
    return residual, residual if normed is None else normed


def rotate_and_write(
    q: Tensor,  # [rows, heads, head_dim], with any strides for rows and heads
    k: Tensor | None,  # [rows, kv heads, head_dim], with dense rows
    v: Tensor | None,
    layer: Tensor,  # [planes, kv heads, slots, head_dim]
    layout: Layout,
    rotation: Sequence[Tensor] = (),  # cos and sin, each [rows, rotary_dim]
    norms: Sequence[Norm | None] = (None, None, None),  # of each head of q, k and v
) -> Tensor:
    """Normalize the heads, apply RoPE, write the KV to the pool, and return dense queries."""
    planes, kv_heads, slots, head_dim = layer.shape
    heads, dims, out = q.shape[1], padded(head_dim), layer.new_empty(q.shape)
    tile = max(1, ROTATED_VALUES // dims)
    # The stride of a single row is arbitrary, and must not decide what is compiled.
    strides = [0 if x is None or len(x) == 1 else x.stride(0) for x in (q, k, v)]
    launch(
        _rotate_and_write,
        (len(q), cdiv(heads, tile)),
        layer,
        *(layout.packed.written, slots, q, k, v if planes > 1 else None, *strides, out),
        *(rotation or (None, None)),
        *(field for norm in norms for field in _fields(norm)),
        *(heads, kv_heads, head_dim, head_dim if heads == 1 else q.stride(1)),
        *(rotation[0].shape[1] if rotation else 0, tile, dims),
    )
    return out


def gate(gates: Tensor, values: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    """Return `activation(gates) * values`. Both are [rows, width], with any stride for rows."""
    rows, width = gates.shape
    out = gates.new_empty((rows, width), dtype=dtype)
    strides = [0 if rows == 1 else x.stride(0) for x in (gates, values)]
    grid = rows, cdiv(width, GATED_VALUES)
    launch(_gate, grid, gates, values, *strides, out, width, activation.name, GATED_VALUES)
    return out


def _fields(norm: Norm | None) -> tuple[Tensor | None, float | None]:
    return (norm.weight, float(norm.epsilon)) if norm else (None, None)


@triton.jit
def _normed(x, weight, epsilon, d, HIDDEN: tl.constexpr):
    if epsilon is not None:
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + epsilon)
    if weight is not None:
        x *= tl.load(weight + d, d < HIDDEN, 0.0)
    return x


@triton.jit
def _add_and_norm(
    x, update, update_weight, update_epsilon, scale, residual, weight, epsilon, normed,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, WIDTH)
    at = tl.program_id(0).to(tl.int64) * HIDDEN + d
    row = tl.load(x + at, d < HIDDEN, 0.0).to(tl.float32)
    if update is not None:
        change = tl.load(update + at, d < HIDDEN, 0.0).to(tl.float32)
        row = (row + _normed(change, update_weight, update_epsilon, d, HIDDEN)) * scale
        tl.store(residual + at, row, d < HIDDEN)
    if normed is not None:
        tl.store(normed + at, _normed(row, weight, epsilon, d, HIDDEN), d < HIDDEN)


@triton.jit
def partner_of(d, half):
    """Return the channel that RoPE pairs with `d`, and the sign of its sine."""
    return tl.where(d < half, d + half, d - half), tl.where(d < half, -1.0, 1.0)


@triton.jit
def _rotated(
    heads, is_head, weight, epsilon, cos, sin, row,
    HEAD_DIM: tl.constexpr, ROTARY_DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Load the `heads` of a row, normalize them and apply RoPE: [heads, DIMS]."""
    d = tl.arange(0, DIMS)[None, :]
    x = tl.load(heads + d, is_head & (d < HEAD_DIM), 0.0).to(tl.float32)
    factor = 1.0
    if epsilon is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + epsilon)[:, None]
    if weight is not None:
        x *= tl.load(weight + d, d < HEAD_DIM, 0.0)
    if ROTARY_DIM:
        other, sign = partner_of(d, ROTARY_DIM // 2)
        rotates, angle = d < ROTARY_DIM, row * ROTARY_DIM + d
        y = tl.load(heads + other, is_head & rotates, 0.0).to(tl.float32)
        if weight is not None:
            y *= tl.load(weight + other, rotates, 0.0)
        x = x * tl.load(cos + angle, rotates, 1.0) + sign * y * tl.load(sin + angle, rotates, 0.0)
    return x * factor


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_write(
    layer, written, slots, q, k, v, q_stride, k_stride, v_stride, out, cos, sin,
    q_weight, q_epsilon, k_weight, k_epsilon, v_weight, v_epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr, ROTARY_DIM: tl.constexpr, TILE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Handle one tile of the query heads of a row, and the KV heads with the same numbers."""
    row, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    head, d = first_head + tl.arange(0, TILE)[:, None], tl.arange(0, DIMS)[None, :]
    queries = q + row * q_stride + head * Q_HEAD_STRIDE
    x = _rotated(
        queries, head < HEADS, q_weight, q_epsilon, cos, sin, row, HEAD_DIM, ROTARY_DIM, DIMS
    )
    tl.store(out + (row * HEADS + head) * HEAD_DIM + d, x, (head < HEADS) & (d < HEAD_DIM))
    slot, is_head = tl.load(written + row), head < KV_HEADS
    if (slot >= 0) & (first_head < KV_HEADS):  # a row of padding has no slot
        target = layer + (head.to(tl.int64) * slots + slot) * HEAD_DIM + d
        if k is not None:
            keys = k + row * k_stride + head * HEAD_DIM
            key = _rotated(
                keys, is_head, k_weight, k_epsilon, cos, sin, row, HEAD_DIM, ROTARY_DIM, DIMS
            )
            tl.store(target, key, is_head & (d < HEAD_DIM))
        if v is not None:
            values = v + row * v_stride + head * HEAD_DIM
            value = _rotated(values, is_head, v_weight, v_epsilon, cos, sin, row, HEAD_DIM, 0, DIMS)
            target += slots.to(tl.int64) * (KV_HEADS * HEAD_DIM)
            tl.store(target, value, is_head & (d < HEAD_DIM))


@triton.jit
def _gate(
    gates, values, gates_stride, values_stride, out,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    x = tl.load(gates + row * gates_stride + d, d < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "SILU":
        x *= tl.sigmoid(x)
    else:
        tl.static_assert(ACTIVATION == "GELU_TANH")
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))  # 1 + tanh(y) = 2 sigmoid(2y)
    x *= tl.load(values + row * values_stride + d, d < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + d, x, d < WIDTH)
