"""Puts KV that was fetched from the tiers into the pool, where it is matched like any other."""

import math
from itertools import groupby

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, ComputedKV
from kvboost.cache.manager import KVCacheManager, Lookup
from kvboost.cache.storage import HostKV
from kvboost.cache.store.fetch import Fetch, FetchRequest
from kvboost.cache.store.tier_client import LoadedRecord


def start_fetch(cache: KVCacheManager, lookup: Lookup) -> Fetch:
    """Ask the tiers for the part of `lookup` that the pool does not have."""
    prefix, in_pool = cache.exact_prefix(lookup), np.zeros(len(lookup.tokens), np.bool_)
    for match in cache.moved_matches(lookup, len(prefix)):
        in_pool[match.start : match.end] = True
    movable = in_pool if lookup.allows_moved else None
    request = FetchRequest(lookup.namespace, lookup.tokens, lookup.offset, len(prefix), movable)
    return cache.tiers.fetch(request)


def promote(cache: KVCacheManager, lookup: Lookup, fetch: Fetch) -> None:
    """Add what `fetch` has loaded so far to the pool and the index, as far as there is room."""
    exact, moved = list(fetch.exact), list(fetch.moved)
    if not exact and not moved:
        return
    prefix = cache.exact_prefix(lookup)
    matched = [match.slots for match in cache.moved_matches(lookup, len(prefix))]
    parts = _continuation(exact, len(prefix), len(lookup.tokens))
    count = sum(kv.shape[3] for kv, _ in parts) + sum(loaded.kv.shape[3] for loaded in moved)
    cache.relieve_memory_pressure(count, [prefix.slots])
    cache.make_room(count, [prefix.slots, *matched])

    slots = cache.exact_prefix(lookup).slots  # making room may have shortened it
    parts = _continuation(exact, len(slots), len(slots) + cache.num_free)
    for expires, run in groupby(parts, lambda part: part[1]):
        slots = _extend_prefix(cache, lookup, slots, [kv for kv, _ in run], expires)
    for loaded in moved:
        if loaded.kv.shape[3] <= cache.num_free:
            with cache.holding_loaded([loaded.kv]) as fresh:
                chunk = loaded.header.chunk(lookup.namespace, fresh)
                _mark_loaded(cache, chunk, loaded.header.expires)
                cache.count_references(cache.index.adopt(chunk))
    cache.enforce_max_chunks()


def _continuation(
    ranges: list[tuple[int, int, LoadedRecord]], start: int, limit: int
) -> list[tuple[HostKV, float]]:
    """Return the loaded KV that runs without a gap from `start` toward `limit`, with expiries."""
    parts = []
    for first, end, loaded in ranges:
        if first <= start < (end := min(end, limit)):
            parts.append((loaded.kv[:, :, :, start - first : end - first], loaded.header.expires))
            start = end
    return parts


def _extend_prefix(
    cache: KVCacheManager, lookup: Lookup, prefix: Ints, parts: list[HostKV], expires: float
) -> Ints:
    """Index `parts` as the continuation of an exact prefix, and return the longer prefix."""
    with cache.holding_loaded(parts) as fresh:
        slots = np.concatenate([prefix, fresh])
        tokens, copied = lookup.tokens[: len(slots)], np.zeros(len(slots), np.bool_)
        change = cache.index.insert(
            ComputedKV(lookup.namespace, tokens, slots, len(slots), copied, offset=lookup.offset)
        )
        for chunk in change.added:
            if chunk.slots[-1] in fresh:
                _mark_loaded(cache, chunk, expires)
        cache.count_references(change)
    return cache.index.exact_prefix(lookup.namespace, tokens, lookup.offset).slots


def _mark_loaded(cache: KVCacheManager, chunk: Chunk, expires: float) -> None:
    # Sealing keeps expiring or quantized KV out of newer chunks, which can then be stored too.
    chunk.expires = expires
    if expires < math.inf or cache.tiers.codec.lossy:
        chunk.seal()
