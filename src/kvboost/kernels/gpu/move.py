"""The kernels that move KV and correct its drift. Each takes all layers in one launch.

They compute the RoPE angles themselves, from `frequencies`: [layers, pairs]. `kv` is [layers,
planes, kv heads, slots, head_dim]. Their reference is `model.runner.kv_mover.KVMover`.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.kernels.devices import upload
from kvboost.kernels.gpu.launch import cdiv, launch, padded
from kvboost.kernels.gpu.rowwise import partner_of

TILE_VALUES = 1024  # the values that one program holds at a time


def move(kv: Tensor, frequencies: Tensor, source: Ints, target: Ints, old: Ints, new: Ints) -> None:
    grid = cdiv(len(source), _tile(kv)), len(kv)
    tokens = _upload(kv, source, target, old, new)
    launch(_move, grid, kv, frequencies, tokens, len(source), *_sizes(kv, frequencies))


def sum_groups(
    kv: Tensor, frequencies: Tensor, slots: Ints, positions: Ints, groups: Ints, count: int
) -> Tensor:  # [layers, planes, kv heads, groups, head_dim]
    """Each sum has one program and one order, so it is the same in every run."""
    layers, planes, kv_heads, _, head_dim = kv.shape
    sums = kv.new_empty((layers, planes, kv_heads, count, head_dim), dtype=torch.float32)
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(count + 1))
    tokens = _upload(kv, slots[order], positions[order], starts)
    grid = count, layers, planes * kv_heads
    launch(_sum_groups, grid, kv, frequencies, tokens, len(slots), sums, *_sizes(kv, frequencies))
    return sums


def shift_groups(
    kv: Tensor, frequencies: Tensor, slots: Ints, positions: Ints, groups: Ints, shifts: Tensor
) -> None:
    grid = cdiv(len(slots), _tile(kv)), len(kv)
    tokens = _upload(kv, slots, positions, groups), len(slots)
    arguments = *tokens, shifts.contiguous(), shifts.shape[3], *_sizes(kv, frequencies)
    launch(_shift_groups, grid, kv, frequencies, *arguments)


def _upload(kv: Tensor, *arrays: Ints) -> Tensor:
    return upload(np.concatenate(arrays), kv.device, np.int32)


def _tile(kv: Tensor) -> int:
    return max(1, TILE_VALUES // padded(kv.shape[4]))


def _sizes(kv: Tensor, frequencies: Tensor) -> tuple[int, ...]:
    _, planes, kv_heads, slots, head_dim = kv.shape
    return slots, planes, kv_heads, head_dim, frequencies.shape[1], _tile(kv), padded(head_dim)


@triton.jit
def _rotation(frequencies, old, new, d, PAIRS: tl.constexpr):
    """Return the cos and the signed sin that take this layer's keys from `old` to `new`.

    Both angles are rounded to float32 as the model rounds them, and subtracted in float64.
    """
    pair = tl.where(d < PAIRS, d, d - PAIRS)
    frequency = tl.load(frequencies + tl.program_id(1) * PAIRS + pair, d < 2 * PAIRS, 0.0)
    angle = (new * frequency).to(tl.float64) - (old * frequency).to(tl.float64)
    turns = angle * tl.full([1, 1], 0.15915494309189535, tl.float64)
    angle = 6.2831853 * (turns - tl.floor(turns + 0.5)).to(tl.float32)
    return tl.cos(angle), tl.sin(angle) * partner_of(d, PAIRS)[1]


@triton.jit
def _load_rotated(rows, is_row, is_key, cos, sin, d, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr):
    x = tl.load(rows + d, is_row & (d < HEAD_DIM), 0.0).to(tl.float32)
    if is_key:
        y = tl.load(rows + partner_of(d, PAIRS)[0], is_row & (d < 2 * PAIRS), 0.0)
        x = x * cos + y.to(tl.float32) * sin
    return x


@triton.jit(do_not_specialize=["count", "slots"])
def _move(
    kv, frequencies, tokens, count, slots,
    PLANES: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token, d = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, DIMS)[None, :]
    tokens, is_token = tokens + token, token < count
    source, target = tl.load(tokens, is_token, 0), tl.load(tokens + count, is_token, 0)
    old, new = tl.load(tokens + 2 * count, is_token, 0), tl.load(tokens + 3 * count, is_token, 0)
    cos, sin = _rotation(frequencies, old, new, d, PAIRS)
    for head in range(PLANES * KV_HEADS):
        first = (tl.program_id(1).to(tl.int64) * PLANES * KV_HEADS + head) * slots
        rows = kv + (first + source) * HEAD_DIM
        x = _load_rotated(rows, is_token, head < KV_HEADS, cos, sin, d, HEAD_DIM, PAIRS)
        tl.store(kv + (first + target) * HEAD_DIM + d, x, is_token & (d < HEAD_DIM))


@triton.jit(do_not_specialize=["count", "slots"])
def _sum_groups(
    kv, frequencies, tokens, count, sums, slots,
    PLANES: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    group, d, head = tl.program_id(0), tl.arange(0, DIMS)[None, :], tl.program_id(2)
    plane = tl.program_id(1).to(tl.int64) * PLANES * KV_HEADS + head
    start, end = tl.load(tokens + 2 * count + group), tl.load(tokens + 2 * count + group + 1)
    total = tl.zeros([TILE, DIMS], tl.float32)
    for first in range(start, end, TILE):
        token = first + tl.arange(0, TILE)[:, None]
        position = tl.load(tokens + count + token, token < end, 0)
        cos, sin = _rotation(frequencies, position, 0 * position, d, PAIRS)
        rows = kv + (plane * slots + tl.load(tokens + token, token < end, 0)) * HEAD_DIM
        total += _load_rotated(rows, token < end, head < KV_HEADS, cos, sin, d, HEAD_DIM, PAIRS)
    sums += (plane * tl.num_programs(0) + group) * HEAD_DIM + d
    tl.store(sums, tl.sum(total, 0)[None, :], d < HEAD_DIM)


@triton.jit(do_not_specialize=["count", "groups", "slots"])
def _shift_groups(
    kv, frequencies, tokens, count, shifts, groups, slots,
    PLANES: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    TILE: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    token, d = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, DIMS)[None, :]
    tokens, is_token = tokens + token, token < count
    slot, position = tl.load(tokens, is_token, 0), tl.load(tokens + count, is_token, 0)
    group, is_value = tl.load(tokens + 2 * count, is_token, 0), is_token & (d < HEAD_DIM)
    cos, sin = _rotation(frequencies, 0 * position, position, d, PAIRS)
    for head in range(PLANES * KV_HEADS):
        plane = tl.program_id(1).to(tl.int64) * PLANES * KV_HEADS + head
        rows = shifts + (plane * groups + group) * HEAD_DIM
        shift = _load_rotated(rows, is_token, head < KV_HEADS, cos, sin, d, HEAD_DIM, PAIRS)
        target = kv + (plane * slots + slot) * HEAD_DIM + d
        tl.store(target, tl.load(target, is_value, 0.0).to(tl.float32) + shift, is_value)
