"""The kernels of recurrent layers. A program keeps its part of a sequence's state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.kernels.gpu.launch import cdiv, launch, padded
from kvboost.kernels.layout import Layout
from kvboost.kernels.recurrent import RecurrenceParams

CHANNELS = 128  # of the convolution, in one program
STATE_VALUES = 2048  # of linear attention, in one program


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool, states: Tensor, layout: Layout
) -> Tensor:
    """Run `ReferenceKernels.convolve`."""
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    launch(
        _convolve,
        (layout.shape.sequences, cdiv(channels, CHANNELS)),
        x.contiguous(),
        *(weight, bias, out, *_state_arguments(states, layout)),
        *(channels, taps, has_silu, 1 << (taps - 1).bit_length(), CHANNELS),
    )
    return out


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    params: RecurrenceParams,
    states: Tensor,
    layout: Layout,
) -> Tensor:
    """Run `ReferenceKernels.recur`."""
    (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
    out, keys = v.new_empty(v.shape, dtype=torch.float32), padded(key_dim)
    values = min(max(1, STATE_VALUES // keys), padded(value_dim))
    launch(
        _recur,
        (layout.shape.sequences, heads, cdiv(value_dim, values)),
        *(x.contiguous() for x in (q, k, v, log_decay, beta)),
        *(float(params.scale), out, *_state_arguments(states, layout)),
        *(heads, key_heads, key_dim, value_dim, params.delta_rule, params.normalizes, keys, values),
    )
    return out


def _state_arguments(states: Tensor, layout: Layout) -> tuple[Tensor | int, ...]:
    if layout.highest_state >= len(states):
        raise ValueError(f"state {layout.highest_state} is outside a pool of {len(states)}")
    packed = layout.packed
    return states, states.stride(0), packed.row_starts, packed.state_sources, packed.state_targets


@triton.jit
def _convolve(
    x, weight, bias, out, states, state_stride, row_starts, sources, targets,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr,
    RING: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Convolve a tile of channels. A ring holds the last inputs, with input `n` at `n % TAPS`."""
    sequence, channel = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    place, is_channel = tl.arange(0, RING)[:, None], channel < CHANNELS
    is_held = (place < TAPS) & is_channel
    first, source = tl.load(row_starts + sequence), tl.load(sources + sequence).to(tl.int64)
    ring = tl.zeros([RING, TILE], tl.float32)
    if source >= 0:
        saved = states + source * state_stride + place * CHANNELS + channel
        ring = tl.load(saved, is_channel & (place < TAPS - 1), 0.0)
    tl.debug_barrier()  # the state may be overwritten in place, by another thread
    for row in range(first, tl.load(row_starts + sequence + 1)):
        tap = (place + TAPS - (row - first) % TAPS) % TAPS  # the newest input has the last tap
        at = tl.cast(row, tl.int64) * CHANNELS + channel
        ring = tl.where((tap == TAPS - 1) & is_held, tl.load(x + at, is_channel, 0.0), ring)
        y = tl.sum(ring * tl.load(weight + tap * CHANNELS + channel, is_held, 0.0), 0)[None, :]
        if bias is not None:
            y += tl.load(bias + channel, is_channel, 0.0)
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(out + at, y, is_channel)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            state = states + target * state_stride + (tap - 1) * CHANNELS + channel
            tl.store(state, ring, is_held & (tap > 0))


@triton.jit
def _recur(
    q, k, v, log_decay, beta, scale, out, states, state_stride, row_starts, sources, targets,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    DELTA_RULE: tl.constexpr, NORMALIZES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Run linear attention for a tile of one head's value channels."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    states += (head * KEY_DIM + i[:, None]) * VALUE_DIM + j[None, :]
    is_state = (i < KEY_DIM)[:, None] & (j < VALUE_DIM)[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.zeros([KEYS, VALUES], tl.float32)
    if source >= 0:
        state = tl.load(states + source * state_stride, is_state, 0.0)
    tl.debug_barrier()  # the state may be overwritten in place, by another thread
    for row in range(tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)):
        at = tl.cast(row, tl.int64) * HEADS + head
        key_at = at // (HEADS // KEY_HEADS) * KEY_DIM + i
        query, key = tl.load(q + key_at, i < KEY_DIM, 0.0), tl.load(k + key_at, i < KEY_DIM, 0.0)
        if NORMALIZES:
            query *= tl.rsqrt(tl.sum(query * query) + 1e-6)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        state *= tl.exp(tl.load(log_decay + at))
        update = tl.load(v + at * VALUE_DIM + j, j < VALUE_DIM, 0.0)
        if DELTA_RULE:
            update -= tl.sum(state * key[:, None], 0)
        state += key[:, None] * (tl.load(beta + at) * update)[None, :]
        tl.store(out + at * VALUE_DIM + j, scale * tl.sum(state * query[:, None], 0), j < VALUE_DIM)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(states + target * state_stride, state, is_state)
