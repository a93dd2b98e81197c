"""Paged attention from the pool, in the manner of FlashAttention-2 and Flash-Decoding.

One kernel serves prefill, scattered repair rows and decoding. PyTorch's own fused attention can
read neither a slot table nor rows at scattered positions.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvboost.kernels.gpu.launch import PROGRAMS, cdiv, find_tile, launch, num_tiles, padded
from kvboost.kernels.layout import Layout
from kvboost.kernels.reference import AttentionParams

MAX_SPLITS = 64
MIN_SPLIT_KEYS = 128  # the fewest keys that are worth a program of their own
MAX_DIMS = 256  # of a program's output. Wider heads take several programs
NO_WINDOW = 1 << 30
SCORED_ROWS, SCORED_KEYS = 32, 64  # in a tile of `_add_scores`
MERGED_SPLITS = 16  # in a step of `_merge_splits`
LOG2_E = tl.constexpr(1.4426950408889634)  # logits are in base 2, since exp2 is native to a GPU


class Tile(NamedTuple):
    queries: int  # the heads of a row that share a KV head lie next to each other
    keys: int
    warps: int
    stages: int = 2  # the blocks of keys that are being loaded at a time


def attend(
    q: Tensor,  # [rows, heads, head_dim], contiguous and in the dtype of the pool
    layer: Tensor,  # [planes, kv heads, slots, head_dim], with the rows' own KV already written
    layout: Layout,
    params: AttentionParams,
) -> Tensor:  # [rows, heads, head_dim]
    (rows, heads, head_dim), (planes, kv_heads, slots, _) = q.shape, layer.shape
    shape, packed, dims = layout.shape, layout.packed, min(padded(head_dim), MAX_DIMS)
    tile = _tile(head_dim, layer.itemsize, mostly_decodes=rows < 4 * shape.sequences)
    queries, output_parts = rows * heads // kv_heads, kv_heads * cdiv(head_dim, dims)
    # The splits depend on the batch's shape and not on its context, so a CUDA graph can keep them.
    busy_tiles = max(cdiv(queries, tile.queries), shape.sequences if tile.queries == 16 else 1)
    programs = PROGRAMS if tile.queries == 16 else PROGRAMS // 2  # more queries cost more to merge
    splits = max(1, min(programs // (busy_tiles * output_parts), MAX_SPLITS))

    out = torch.empty_like(q)
    # The log-sum-exp of each query: over the whole context, and then over each split.
    lse = q.new_empty((1 + splits, rows, heads), dtype=torch.float32)
    parts = q.new_empty((splits, *q.shape), dtype=torch.float32) if splits > 1 else lse
    inputs = q, layer, packed.row_starts, packed.table_starts, packed.table, packed.entries, lse
    sizes = shape.sequences, slots, params.window or NO_WINDOW, params.scale, params.cap or None
    constants = heads, kv_heads, head_dim, params.is_chunked and bool(params.window)
    launch(
        _attend,
        (num_tiles(queries, shape.sequences, tile.queries), output_parts, splits),
        *(*inputs, *sizes, params.sinks, out, parts, rows),
        *(*constants, planes, tile.queries, tile.keys, dims, MIN_SPLIT_KEYS),
        warps=tile.warps,
        stages=tile.stages,
    )
    if splits > 1:
        arguments = parts, lse, params.sinks, out, splits, heads, head_dim, padded(head_dim)
        warps = cdiv(padded(head_dim), 128)
        launch(_merge_splits, (rows * heads,), *arguments, MAX_SPLITS, MERGED_SPLITS, warps=warps)
    if shape.scored_queries:
        tiles = num_tiles(shape.scored_queries, shape.sequences, SCORED_ROWS)
        scores = layout.attention_scores
        launch(
            _add_scores,
            (tiles, kv_heads, MAX_SPLITS),
            *(*inputs, *sizes, packed.score_starts, packed.score_width, scores),
            *(*constants, scores.shape[1], SCORED_ROWS, SCORED_KEYS),
            warps=8,
        )
    return out


def _tile(head_dim: int, itemsize: int, mostly_decodes: bool) -> Tile:
    """Return a tile that fits the registers, and the 99 KB of shared memory of sm_86.

    Those for a `head_dim` up to 128 were tuned on an H200.
    """
    if itemsize > 2 or head_dim > MAX_DIMS:
        return Tile(16, 32, 8)
    if head_dim > 128:
        return Tile(16, 32, 4) if mostly_decodes else Tile(64, 32, 8)
    return Tile(16, 128, 4) if mostly_decodes else Tile(64, 64, 4, stages=3)


@triton.jit
def _first_visible(entry, window, CHUNKED: tl.constexpr):
    return entry - entry % window if CHUNKED else tl.maximum(entry - window + 1, 0)


@triton.jit
def _load_heads(rows, is_valid, first, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr):
    """Load the channels from `first` on of the heads that `rows` point to: [rows, DIMS]."""
    d = first + tl.arange(0, DIMS)[None, :]
    return tl.load(rows[:, None] + d, is_valid[:, None] & (d < HEAD_DIM), 0.0)


@triton.jit
def _products_in_steps(queries, is_query, keys, is_key, HEAD_DIM: tl.constexpr):
    """Multiply queries by keys 64 channels at a time, so that a head may have any width."""
    products = tl.zeros([queries.shape[0], keys.shape[0]], tl.float32)
    for first in range(0, HEAD_DIM, 64):
        q = _load_heads(queries, is_query, first, HEAD_DIM, 64)
        k = _load_heads(keys, is_key, first, HEAD_DIM, 64)
        products = tl.dot(q, tl.trans(k), products, input_precision="ieee")
    return products


@triton.jit
def _logits(products, scale, cap):
    if cap is None:
        logits = products * (scale * LOG2_E)
    else:
        logits = (2 * tl.sigmoid(products * (2 * scale / cap)) - 1) * (cap * LOG2_E)
    return logits


@triton.jit
def _masked(logits, entries, lowest, highest):
    is_visible = (entries[None, :] >= lowest[:, None]) & (entries[None, :] <= highest[:, None])
    return tl.where(is_visible, logits, -float("inf"))


@triton.jit
def _with_sink(lse, sink):
    top = tl.maximum(lse, sink * LOG2_E)
    return top + tl.log2(tl.exp2(lse - top) + tl.exp2(sink * LOG2_E - top))


@triton.jit(do_not_specialize=["sequences", "slots", "window", "rows"])
def _attend(
    q, layer, row_starts, table_starts, table, index, lse,
    sequences, slots, window, scale, cap, sinks, out, parts, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CHUNKED: tl.constexpr,
    PLANES: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    MIN_SPLIT_KEYS: tl.constexpr,
):  # fmt: skip
    """Attend for one tile of a sequence's queries, one KV head and one split of the context."""
    GQA: tl.constexpr = HEADS // KV_HEADS  # the query heads of one KV head
    sequence, first, count = find_tile(row_starts, sequences, GQA, QUERIES)
    if count <= 0:
        return
    kv_head, split, splits = tl.program_id(1) % KV_HEADS, tl.program_id(2), tl.num_programs(2)
    first_dim = tl.program_id(1) // KV_HEADS * DIMS
    query, is_query = (
        first + tl.minimum(tl.arange(0, QUERIES), count - 1),
        tl.arange(0, QUERIES) < count,
    )
    head = kv_head * GQA + query % GQA
    at = (query // GQA).to(tl.int64) * HEADS + head
    highest = tl.load(index + query // GQA)
    lowest = _first_visible(highest, window, CHUNKED)
    table += tl.load(table_starts + sequence)
    keys = layer + kv_head.to(tl.int64) * slots * HEAD_DIM
    values = keys + slots.to(tl.int64) * ((PLANES - 1) * KV_HEADS * HEAD_DIM)

    start, end = tl.min(lowest), tl.max(highest) + 1
    split_keys = tl.maximum(tl.cdiv(end - start, splits * KEYS) * KEYS, MIN_SPLIT_KEYS)
    start += split * split_keys
    end = tl.minimum(end, start + split_keys)
    if HEAD_DIM <= DIMS:
        queries = _load_heads(q + at * HEAD_DIM, is_query, 0, HEAD_DIM, DIMS)
    top = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that a masked block gives no NaN
    total, result = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, DIMS], tl.float32)
    # The blocks that every query sees whole need no mask. Decoding would gain nothing from that.
    seen_by_all = tl.minimum(tl.min(highest) + 1, end) - start
    has_unmasked = (QUERIES > 16) & (tl.max(lowest) <= start) & (seen_by_all > 0)
    masked_from = start + tl.where(has_unmasked, seen_by_all // KEYS * KEYS, 0)
    for MASKED in tl.static_range(0 if QUERIES > 16 else 1, 2):
        for block in range(masked_from if MASKED else start, end if MASKED else masked_from, KEYS):
            entries = block + tl.arange(0, KEYS)
            is_key = entries < end if MASKED else tl.full([KEYS], True, tl.int1)
            offsets = tl.load(table + entries, is_key, 0).to(tl.int64) * HEAD_DIM
            if HEAD_DIM <= DIMS:
                k = _load_heads(keys + offsets, is_key, 0, HEAD_DIM, DIMS)
                products = tl.dot(queries, tl.trans(k), input_precision="ieee")
            else:
                products = _products_in_steps(
                    q + at * HEAD_DIM, is_query, keys + offsets, is_key, HEAD_DIM
                )
            logits = _logits(products, scale, cap)
            if MASKED:
                logits = _masked(logits, entries, lowest, highest)
            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, rescale = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
            v = _load_heads(values + offsets, is_key, first_dim, HEAD_DIM, DIMS)
            result *= rescale[:, None]
            result = tl.dot(weights.to(v.dtype), v, result, input_precision="ieee")
            top, total = new_top, total * rescale + tl.sum(weights, 1)

    own_lse = top + tl.log2(tl.maximum(total, 1e-30))
    if sinks is not None:
        own_lse = tl.where(splits == 1, _with_sink(own_lse, tl.load(sinks + head)), own_lse)
    result *= tl.exp2(top - own_lse)[:, None]
    d = first_dim + tl.arange(0, DIMS)[None, :]
    is_output = is_query[:, None] & (d < HEAD_DIM)
    if splits == 1:
        tl.store(out + at[:, None] * HEAD_DIM + d, result, is_output)
        tl.store(lse + at, own_lse, is_query)
    else:
        if start < end:  # a short context leaves most splits empty
            tl.store(parts + (at + split * rows * HEADS)[:, None] * HEAD_DIM + d, result, is_output)
        tl.store(lse + at + (1 + split) * rows * HEADS, own_lse, is_query)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    parts, lse, sinks, out, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, MAX_SPLITS: tl.constexpr,
    STEP: tl.constexpr,
):  # fmt: skip
    """Merge the splits of one head of one row, by their log-sum-exp."""
    at, queries = tl.program_id(0), tl.num_programs(0)
    every = tl.arange(0, MAX_SPLITS)
    each_lse = tl.load(lse + (1 + every) * queries + at, every < splits, -float("inf"))
    top = tl.max(each_lse)
    whole_lse = top + tl.log2(tl.sum(tl.exp2(each_lse - top)))
    if sinks is not None:
        whole_lse = _with_sink(whole_lse, tl.load(sinks + at % HEADS))
    result = tl.zeros([STEP, DIMS], tl.float32)
    for first in range(0, splits, STEP):
        split = first + tl.arange(0, STEP)
        shares = tl.load(lse + (1 + split) * queries + at, split < splits, -float("inf"))
        rows = parts + (split * queries + at) * HEAD_DIM
        outputs = _load_heads(rows, shares > -1e29, 0, HEAD_DIM, DIMS)
        result += outputs * tl.exp2(shares - whole_lse)[:, None]
    d = tl.arange(0, DIMS)
    tl.store(out + at * HEAD_DIM + d, tl.sum(result, 0), d < HEAD_DIM)
    tl.store(lse + at, whole_lse)


@triton.jit(
    do_not_specialize=["sequences", "slots", "window"], do_not_specialize_on_alignment=["scores"]
)
def _add_scores(
    q, layer, row_starts, table_starts, table, index, lse,
    sequences, slots, window, scale, cap, score_starts, score_width, scores,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CHUNKED: tl.constexpr,
    SCORE_HEADS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Add the squared attention weights of a tile of scored queries, for one KV head."""
    GQA: tl.constexpr = HEADS // KV_HEADS
    sequence, first, count = find_tile(score_starts, sequences, 1, ROWS)
    if count <= 0:
        return
    kv_head = tl.program_id(1).to(tl.int64)
    scored, is_query = first + tl.minimum(tl.arange(0, ROWS), count - 1), tl.arange(0, ROWS) < count
    # The scored queries are the last rows of their sequence.
    row = scored - tl.load(score_starts + sequence + 1) + tl.load(row_starts + sequence + 1)
    highest = tl.load(index + row)
    lowest, end = _first_visible(highest, window, CHUNKED), tl.max(highest) + 1
    table += tl.load(table_starts + sequence)
    scores += ((scored * SCORE_HEADS + kv_head) * tl.load(score_width))[:, None]
    for block in range(tl.program_id(2) * KEYS, end, tl.num_programs(2) * KEYS):
        entries = block + tl.arange(0, KEYS)
        is_key = entries < end
        keys = layer + (kv_head * slots + tl.load(table + entries, is_key, 0)) * HEAD_DIM
        is_score = is_query[:, None] & is_key[None, :]
        total = tl.load(scores + entries[None, :], is_score, 0.0)
        for head in range(GQA):
            at = row.to(tl.int64) * HEADS + kv_head * GQA + head
            products = _products_in_steps(q + at * HEAD_DIM, is_query, keys, is_key, HEAD_DIM)
            logits = _masked(_logits(products, scale, cap), entries, lowest, highest)
            total += tl.exp2(2 * (logits - tl.load(lse + at)[:, None]))
        tl.store(scores + entries[None, :], total, is_score)
