"""Attention from the pool over scattered rows, in the manner of FlashAttention-2."""

import triton
import triton.language as tl


@triton.jit
def _scores(q, keys, index, entries, scale, cap, window, CAPS: tl.constexpr, DOT: tl.constexpr):
    scores = tl.dot(q.to(DOT), tl.trans(keys.to(DOT)), input_precision="ieee") * scale
    if CAPS:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    distance = index[:, None] - entries[None, :]
    return tl.where((distance >= 0) & (distance < window), scores, -float("inf"))


@triton.jit
def _gather(plane, table, entries, end, head_dim, HEAD_DIM: tl.constexpr):
    slots = tl.load(table + entries, entries < end, 0).to(tl.int64)
    d = tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(
        plane + slots[:, None] * head_dim + d, (entries < end)[:, None] & (d < head_dim), 0.0
    )


@triton.jit
def attend(
    q, layer, table, base, index, tiles, out, lse,
    rows, heads, group, head_dim, slots, window, scale, cap,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
    CAPS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Compute attention for one tile of a sequence's rows, one KV head and one context split.

    The split's result goes to `out`, [splits, rows, heads, head_dim], and its log-sum-exp to `lse`,
    [splits, rows, heads].
    """
    kv_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first, count = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    query, d = tl.arange(0, QUERIES), tl.arange(0, HEAD_DIM)[None, :]
    row, is_valid = first + tl.minimum(query // group, count - 1), query < count * group
    at = row.to(tl.int64) * heads + kv_head * group + query % group
    queries = tl.load(q + at[:, None] * head_dim + d, d < head_dim, 0.0)
    query_entry, table = tl.load(index + row), table + tl.load(base + first)
    keys = layer + kv_head * slots * head_dim
    values = layer + (kv_head + heads // group) * slots * head_dim

    window_start = tl.maximum(tl.load(index + first) - window + 1, 0)
    end = tl.load(index + first + count - 1) + 1
    split_size = tl.cdiv(tl.cdiv(end - window_start, tl.num_programs(2)), BLOCK) * BLOCK
    start = window_start + split * split_size
    end = tl.minimum(end, start + split_size)
    # Finite, so that a fully masked block gives no NaN.
    running_max = tl.full([QUERIES], -1e30, tl.float32)
    total, result = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, HEAD_DIM], tl.float32)
    for block in range(start, end, BLOCK):
        entries = block + tl.arange(0, BLOCK)
        gathered = _gather(keys, table, entries, end, head_dim, HEAD_DIM)
        scores = _scores(queries, gathered, query_entry, entries, scale, cap, window, CAPS, DOT)
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        gathered = _gather(values, table, entries, end, head_dim, HEAD_DIM)
        result = tl.dot(
            weights.to(DOT), gathered.to(DOT), result * rescale[:, None], input_precision="ieee"
        )
        running_max, total = new_max, total * rescale + tl.sum(weights, 1)
    at, total = at + split * rows * heads, tl.maximum(total, 1e-30)
    tl.store(
        out + at[:, None] * head_dim + d,
        result / total[:, None],
        is_valid[:, None] & (d < head_dim),
    )
    tl.store(lse + at, running_max + tl.log(total), is_valid)


@triton.jit
def add_scores(
    q, layer, table, base, index, scored_rows, lse, attention_scores,
    heads, group, head_dim, slots, window, scale, cap, scores_stride,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr,
    CAPS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Add the squared attention weights of one scored query, KV head and block of keys."""
    score_index, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = tl.load(scored_rows + score_index)
    query = tl.arange(0, QUERIES)
    d = tl.arange(0, HEAD_DIM)[None, :]
    at = row.to(tl.int64) * heads + kv_head * group + query % group
    queries = tl.load(q + at[:, None] * head_dim + d, d < head_dim, 0.0)
    entries, end = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK), tl.load(index + row) + 1
    keys = layer + kv_head * slots * head_dim
    gathered = _gather(keys, table + tl.load(base + row), entries, end, head_dim, HEAD_DIM)
    scores = _scores(queries, gathered, end - 1 + 0 * query, entries, scale, cap, window, CAPS, DOT)
    weights = tl.where((query < group)[:, None], tl.exp(scores - tl.load(lse + at)[:, None]), 0.0)
    attention_scores += (score_index * (heads // group) + kv_head) * scores_stride + entries
    tl.store(
        attention_scores,
        tl.load(attention_scores, entries < end) + tl.sum(weights * weights, 0),
        entries < end,
    )
