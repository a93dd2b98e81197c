"""The index and the pool together, inside their budgets."""

from collections import Counter
from typing import Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.engine.request import Request
from kvboost.index import Chunk, Cutter, Index, Namespace, Reading
from kvboost.kv import Pool, Slots
from kvboost.results import TokenKind


class Cache:
    """Each chunk of the index holds one reference to each of its slots."""

    def __init__(self, pool: Pool, cutter: Cutter, max_chunks: int | None) -> None:
        self.pool = pool
        self.index = Index(cutter)
        self._max_chunks = max_chunks
        self._counts: Counter[str] = Counter()

    def take(self, count: int) -> Ints:
        """Fresh slots, evicting chunks until there are enough."""
        while self.pool.slots.free < count and len(self.index):
            self._evict()
        return self.pool.slots.take(count)

    def store(self, reading: Reading) -> int:
        """Returns how many chunks were added and fit."""
        change = self.index.insert(reading)
        for chunk in change.added:
            self.pool.slots.share(chunk.slots)
        for slots in change.released:
            self.pool.slots.release(slots)
        kept = set(change.added)
        while self._max_chunks and len(self.index) > self._max_chunks:
            kept.discard(self._evict())
        return len(kept)

    def clear(self, namespace: Namespace | None = None) -> None:
        """Empty one namespace, or else all of them and the counts."""
        for chunk in [each for each in self.index if namespace in (None, each.namespace)]:
            self._drop(chunk)
        if namespace is None:
            self._counts.clear()

    def start_over(self) -> None:
        """Forget all chunks and references, without relying on any of them."""
        self.index = Index(self.index.cutter)
        self.pool.slots = Slots(self.pool.slots.total)

    def count(self, request: Request) -> None:
        tokens = {kind: request.count(kind) for kind in TokenKind}
        self._counts.update({f"{kind}_tokens": count for kind, count in tokens.items()})
        if tokens[TokenKind.MOVED]:
            self._counts["approximate_hits"] += 1
        else:
            self._counts["cache_hits" if tokens[TokenKind.EXACT] else "cache_misses"] += 1

    def stats(self) -> dict[str, Any]:
        slots, counts = self.pool.slots, self._counts
        # Counted from the chunks, not from the references, so that a leak would show.
        cached = np.zeros(slots.touched, np.bool_)
        for chunk in self.index:
            cached[chunk.slots] = True
        cached_slots = int(np.count_nonzero(cached))
        outcomes = {n: counts[n] for n in ("cache_hits", "approximate_hits", "cache_misses")}
        lookups = max(1, sum(outcomes.values()))
        return {
            "hot_chunks": len(self.index),
            "hot_memory_mb": cached_slots * self.pool.shape.bytes / 1e6,
            **outcomes,
            "hit_rate": (counts["cache_hits"] + counts["approximate_hits"]) / lookups,
            "exact_hit_rate": counts["cache_hits"] / lookups,
            **{f"{kind}_tokens": counts[f"{kind}_tokens"] for kind in TokenKind},
            "evictions": counts["evictions"],
            "total_slots": slots.total,
            "free_slots": slots.free,
            "cached_slots": cached_slots,
            "bytes_per_token": self.pool.shape.bytes,
        }

    def _evict(self) -> Chunk:
        chunk = self.index.victim()
        self._drop(chunk)
        self._counts["evictions"] += 1
        return chunk

    def _drop(self, chunk: Chunk) -> None:
        self.index.remove(chunk)
        self.pool.slots.release(chunk.slots)
