"""Brings what a waiting request lacks from the tiers into the pool, to be matched as usual."""

import math
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, ComputedKV, Match, Prefix
from kvboost.cache.manager import InUse, KVCacheManager
from kvboost.cache.pool import HostKV, Loss
from kvboost.cache.store.fetch import WORTH_A_LOAD, Fetch, FetchRequest
from kvboost.cache.store.tier_client import Loaded
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.request import Request
from kvboost.options import GenerationMode

GLANCE, NAP = 0.005, 0.02  # seconds to wait for a fetch: as it begins, and when nothing else runs


class Loader:
    """One request is fetched for at a time, which bounds what waits outside the pool."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._current: tuple[Request, Fetch] | None = None

    def look_ahead(self, waiting: Iterable[Request]) -> None:
        """Begin on the first that has not had its turn, unless a fetch is under way."""
        if self._current and not self._current[0].over:
            return
        self._current = None
        if request := next(filter(self.awaits, waiting), None):
            self._current = request, self._cache.tiers.fetch(self._need(request))
            self._current[1].wait(GLANCE)

    def awaits(self, request: Request) -> bool:
        """Whether the tiers have yet to give it what they have."""
        cache = self._cache
        request.loaded = (
            request.loaded
            or not (cache.tiers and request.reads_cache)
            or request.namespace.startswith(PRIVATE)
            or len(request.prompt) - len(cache.prefix(request)) < WORTH_A_LOAD
        )
        if request.loaded and self._current and self._current[0] is request:
            self._current = None  # another request read its text meanwhile
        return not request.loaded

    def has_arrived(self, request: Request) -> bool:
        return bool(self._current and self._current[0] is request and self._current[1].is_over)

    def wait(self) -> None:
        if self._current:
            self._current[1].wait(NAP)

    def drop(self) -> None:
        """Its request will be fetched for again."""
        self._current = None

    def promote(self, in_use: InUse) -> None:
        """Put what has arrived into the pool, as far as there is room."""
        if not self._current:
            return
        (request, fetch), self._current = self._current, None
        request.loaded, cache, pool = True, self._cache, self._cache.pool
        if not fetch.exact and not fetch.moved:
            return
        prefix, matches = self._in_pool(request)
        ranges, moved = list(fetch.exact), list(fetch.moved)
        pieces = _beyond(ranges, len(prefix), len(request.prompt))
        wanted = sum(kv.shape[3] for kv, _ in pieces) + sum(each.kv.shape[3] for each in moved)
        cache.relieve(wanted, lambda: [*in_use(), prefix.slots])
        cache.make_room(wanted, lambda: [*in_use(), prefix.slots, *(m.slots for m in matches)])
        prefix = self._in_pool(request)[0]
        slots, pieces = prefix.slots, _beyond(ranges, len(prefix), len(prefix) + pool.slots.free)
        for expires, run in groupby(pieces, lambda piece: piece[1]):
            fresh = [self._placed(kv) for kv, _ in run]
            slots = self._extend(request, slots, np.concatenate(fresh), expires)
        for each in moved:
            if each.kv.shape[3] <= pool.slots.free:
                self._adopt(request, each)
        cache.trim()

    def _need(self, request: Request) -> FetchRequest:
        prefix, matches = self._in_pool(request)
        found = np.zeros(len(request.prompt), np.bool_)
        for match in matches:
            found[match.start : match.end] = True
        movable = found if request.mode is GenerationMode.CHUNK_KV_REUSE else None
        return FetchRequest(request.namespace, request.prompt, request.offset, len(prefix), movable)

    def _in_pool(self, request: Request) -> tuple[Prefix, list[Match]]:
        prefix = self._cache.index.exact_prefix(request.namespace, request.prompt, request.offset)
        return prefix, self._cache.matches(request, prefix)

    def _placed(self, kv: HostKV) -> Ints:
        pool, lossy = self._cache.pool, self._cache.tiers.codec.lossy
        slots = pool.take(kv.shape[3], Loss.QUANTIZED if lossy else Loss.NONE)
        pool.write(slots, kv)
        return slots

    def _extend(self, request: Request, before: Ints, fresh: Ints, expires: float) -> Ints:
        """Add to the exact prefix. Returns the slots of all of it."""
        cache, end = self._cache, len(before) + len(fresh)
        tokens, slots = request.prompt[:end], np.concatenate([before, fresh])
        copied = np.zeros(end, np.bool_)
        change = cache.index.insert(
            ComputedKV(request.namespace, tokens, slots, end, copied, offset=request.offset)
        )
        for chunk in change.added:
            if chunk.slots[-1] in fresh:
                self._mark(chunk, expires)
        cache.account(change)
        cache.pool.slots.release(fresh)
        return cache.index.exact_prefix(request.namespace, tokens, request.offset).slots

    def _adopt(self, request: Request, loaded: Loaded) -> None:
        label, slots = loaded.label, self._placed(loaded.kv)
        chunk = label.chunk(request.namespace, slots)
        self._mark(chunk, label.expires)
        self._cache.account(self._cache.index.adopt(chunk))
        self._cache.pool.slots.release(slots)

    def _mark(self, chunk: Chunk, expires: float) -> None:
        """Sealed, quantized KV stays out of new chunks, which can then be stored in their turn."""
        chunk.expires = expires
        if expires < math.inf or self._cache.tiers.codec.lossy:
            chunk.seal()


def _beyond(
    ranges: list[tuple[int, int, Loaded]], reached: int, limit: int
) -> list[tuple[HostKV, float]]:
    """The KV from `reached` towards `limit`, without a gap, and when each piece expires."""
    pieces = []
    for start, end, loaded in ranges:
        if start <= reached < (end := min(end, limit)):
            pieces.append((loaded.kv[:, :, :, reached - start : end - start], loaded.label.expires))
            reached = end
    return pieces
