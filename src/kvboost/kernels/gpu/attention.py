"""Attention from the pool over scattered rows, in the manner of FlashAttention-2."""

import triton
import triton.language as tl


@triton.jit
def _scores(q, keys, index, places, scale, cap, window, CAPS: tl.constexpr, DOT: tl.constexpr):
    scores = tl.dot(q.to(DOT), tl.trans(keys.to(DOT)), input_precision="ieee") * scale
    if CAPS:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    distance = index[:, None] - places[None, :]
    return tl.where((distance >= 0) & (distance < window), scores, -float("inf"))


@triton.jit
def _gather(plane, table, places, end, width, WIDTH: tl.constexpr):
    slots = tl.load(table + places, places < end, 0).to(tl.int64)
    d = tl.arange(0, WIDTH)[None, :]
    return tl.load(plane + slots[:, None] * width + d, (places < end)[:, None] & (d < width), 0.0)


@triton.jit
def attend(
    q, layer, table, base, index, tiles, out, lse,
    rows, heads, group, width, slots, window, scale, cap,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
    CAPS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """A program takes some rows of one sequence, one KV head, and one split of the context.

    It leaves that split's result and log-sum-exp: [splits, rows, heads, width] and without width.
    """
    kv_head, split = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first, count = tl.load(tiles + 2 * tl.program_id(0)), tl.load(tiles + 2 * tl.program_id(0) + 1)
    query, d = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    row, real = first + tl.minimum(query // group, count - 1), query < count * group
    at = row.to(tl.int64) * heads + kv_head * group + query % group
    own = tl.load(q + at[:, None] * width + d, d < width, 0.0)
    place, table = tl.load(index + row), table + tl.load(base + first)
    keys = layer + kv_head * slots * width
    values = layer + (kv_head + heads // group) * slots * width

    seen, end = (
        tl.maximum(tl.load(index + first) - window + 1, 0),
        tl.load(index + first + count - 1) + 1,
    )
    share = tl.cdiv(tl.cdiv(end - seen, tl.num_programs(2)), BLOCK) * BLOCK
    start = seen + split * share
    end = tl.minimum(end, start + share)
    top = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that a masked block gives no NaN
    total, result = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, WIDTH], tl.float32)
    for block in range(start, end, BLOCK):
        places = block + tl.arange(0, BLOCK)
        some = _gather(keys, table, places, end, width, WIDTH)
        scores = _scores(own, some, place, places, scale, cap, window, CAPS, DOT)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        some = _gather(values, table, places, end, width, WIDTH)
        result = tl.dot(
            weights.to(DOT), some.to(DOT), result * fade[:, None], input_precision="ieee"
        )
        top, total = higher, total * fade + tl.sum(weights, 1)
    at, total = at + split * rows * heads, tl.maximum(total, 1e-30)
    tl.store(out + at[:, None] * width + d, result / total[:, None], real[:, None] & (d < width))
    tl.store(lse + at, top + tl.log(total), real)


@triton.jit
def weigh(
    q, layer, table, base, index, scored_queries, lse, mass,
    heads, group, width, slots, window, scale, cap, mass_width,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr,
    CAPS: tl.constexpr, DOT: tl.constexpr,
):  # fmt: skip
    """Adds the squared weights of one watched row, one KV head and one block to `mass`."""
    line, kv_head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, query, d = (
        tl.load(scored_queries + line),
        tl.arange(0, QUERIES),
        tl.arange(0, WIDTH)[None, :],
    )
    at = row.to(tl.int64) * heads + kv_head * group + query % group
    own = tl.load(q + at[:, None] * width + d, d < width, 0.0)
    places, end = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK), tl.load(index + row) + 1
    keys = layer + kv_head * slots * width
    some = _gather(keys, table + tl.load(base + row), places, end, width, WIDTH)
    scores = _scores(own, some, end - 1 + 0 * query, places, scale, cap, window, CAPS, DOT)
    weights = tl.where((query < group)[:, None], tl.exp(scores - tl.load(lse + at)[:, None]), 0.0)
    mass += (line * (heads // group) + kv_head) * mass_width + places
    tl.store(mass, tl.load(mass, places < end) + tl.sum(weights * weights, 0), places < end)
