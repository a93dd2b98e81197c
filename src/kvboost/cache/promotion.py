"""Puts KV that was fetched from the tiers into the pool, where it is matched like any other."""

from dataclasses import replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from kvboost.cache.index import Lookup, Prefix
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.spec import HostKV
from kvboost.cache.store.fetch import Fetch, FetchRequest
from kvboost.cache.store.tier_client import LoadedRecord


def start_fetch(cache: KVCacheManager, lookup: Lookup) -> Fetch:
    """Ask the tiers for the part of `lookup` that the pool does not have."""
    prefix = _held_prefix(cache, lookup)
    # Loaded tokens are whole, and wait outside the pool, so no more are asked for than fit in it.
    lookup = replace(lookup, tokens=lookup.tokens[: len(prefix) + cache.num_slots])
    in_pool = np.zeros(len(lookup.tokens), np.bool_)
    for match in cache.moved_matches(lookup, len(prefix)):
        in_pool[match.start : match.end] = True
    matched = in_pool if lookup.allows_moved else None
    shared = _request(cache, lookup.shared, matched) if lookup.shared else None
    return cache.tiers.fetch(replace(_request(cache, lookup, matched), shared=shared))


def _request(
    cache: KVCacheManager, lookup: Lookup, matched: NDArray[np.bool_] | None
) -> FetchRequest:
    prefix, wanted = _held_prefix(cache, lookup), range(0)
    if cache.recurrent:
        wanted = range(len(cache.usable_part(prefix, lookup)) + 1, lookup.max_prefix + 1)
    return FetchRequest(
        lookup.namespace, lookup.tokens, lookup.offset, len(prefix), matched, wanted
    )


def promote(cache: KVCacheManager, lookup: Lookup, fetch: Fetch) -> None:
    """Add what `fetch` has loaded so far to the pool and the index, as far as there is room."""
    if lookup.shared and fetch.shared:
        promote(cache, lookup.shared, fetch.shared)
    exact, moved = list(fetch.prefix_records), list(fetch.moved_records)
    if not exact and not moved and not fetch.snapshots:
        return
    prefix = _held_prefix(cache, lookup)
    matched = [match.slots for match in cache.moved_matches(lookup, len(prefix))]
    parts = _continuation(exact, len(prefix), len(lookup.tokens))
    count = sum(kv.shape[3] for kv, _ in parts) + sum(loaded.kv.shape[3] for loaded in moved)
    cache.relieve_memory_pressure(count, [prefix.slots])
    cache.make_room(count, [prefix.slots, *matched])

    slots = _held_prefix(cache, lookup).slots  # making room may have shortened it
    parts = _continuation(exact, len(slots), len(slots) + cache.num_free)
    for expires, run in groupby(parts, lambda part: part[1]):
        slots = cache.store_loaded_prefix(lookup, slots, [kv for kv, _ in run], expires)
    for loaded in moved:
        if loaded.kv.shape[3] <= cache.num_free:
            cache.store_loaded_chunk(lookup.namespace, loaded)
    cache.enforce_max_chunks()
    if cache.recurrent:
        cache.recurrent.store_loaded(lookup, list(fetch.snapshots))


def _held_prefix(cache: KVCacheManager, lookup: Lookup) -> Prefix:
    return cache.up_to_last_window(cache.exact_prefix(lookup), lookup)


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
