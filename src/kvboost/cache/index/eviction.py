"""Eviction policies, and the queue that orders chunks by them.

Every policy is GreedyDual (Young, 1994). A chunk's priority is its value plus the clock at its last
use, and the clock is the priority of the last chunk evicted. So a chunk that was once valuable ages
out.
"""

import heapq
from collections.abc import Callable, Generator, Sequence
from itertools import count

import numpy as np

from kvboost.cache.index.chunks import COPY, Chunk
from kvboost.options import Eviction

COST_DOUBLING_POSITION = 32_000  # where attention doubles a token's cost, in an 8B model

# The value that one hit adds, where an unused chunk has a value of 1. A passage that was retrieved
# twice stays popular for a long time, whereas a prefix is usually a conversation, which ends.
PREFIX_USE_WEIGHT, MOVED_USE_WEIGHT = 1, 16


def _expected_saving(chunk: Chunk) -> float:
    """Estimate the work that a chunk will save, for each slot that it takes."""
    movable_share = np.count_nonzero(chunk.movable != COPY) / len(chunk.slots)
    demand = PREFIX_USE_WEIGHT * chunk.uses + MOVED_USE_WEIGHT * chunk.moves
    return movable_share * (1 + demand * (1 + chunk.position / COST_DOUBLING_POSITION))


VALUE_FUNCTIONS: dict[Eviction, Callable[[Chunk], float]] = {
    Eviction.AUTO: _expected_saving,
    Eviction.LRU: lambda chunk: 0,
    Eviction.FREQUENCY: lambda chunk: 1 + chunk.uses + chunk.moves,
    # Keys of a small norm draw the most attention (Devoto et al., arXiv 2406.11430).
    Eviction.IMPORTANCE: lambda chunk: 1 / (1 + chunk.key_norm),
}

# The flag is False for a chunk that is evicted first. The priority and a tie breaker follow it.
HeapEntry = tuple[bool, float, int, Chunk]


class EvictionQueue:
    """A priority queue of the chunks that may be evicted.

    Chunks added with `evict_first`, such as copies that can be made again, go before all others.
    """

    def __init__(self, policy: Eviction) -> None:
        self._value, self._keeps_parents = VALUE_FUNCTIONS[policy], policy is Eviction.AUTO
        self._entries: dict[Chunk, HeapEntry] = {}
        self._heap: list[HeapEntry] = []  # also holds outdated entries
        self._clock, self._tie_breakers = 0.0, count()

    def add(self, chunk: Chunk, *, evict_first: bool) -> None:
        self._push(chunk, not evict_first, self._clock + self._value(chunk))

    def put_first(self, chunks: Sequence[Chunk]) -> None:
        """Have a text's chunks evicted first, from its end, until a hit renews them."""
        for chunk in (chunk for chunk in reversed(chunks) if chunk in self._entries):
            self._push(chunk, False, self._clock)

    def first_victims(self) -> list[Chunk]:
        return [chunk for chunk, entry in self._entries.items() if not entry[0]]

    def remove(self, chunk: Chunk) -> None:
        del self._entries[chunk]

    def renew(self, chunks: Sequence[Chunk], *, chain: bool) -> None:
        """Recompute the priorities of a text's chunks from the current clock.

        The last chunk is renewed first, so that among equal priorities it is evicted first. In a
        `chain`, a chunk is usable only after those before it, so `auto` lets none outlast them.
        """
        floor = 0.0
        for chunk in reversed(chunks):
            if entry := self._entries.get(chunk):
                priority = max(floor, self._clock + self._value(chunk))
                self._push(chunk, entry[0] or (chain and not chunk.lineage), priority)
                floor = priority if chain and self._keeps_parents else 0

    def victims(self) -> Generator[Chunk, None, None]:
        """Yield chunks in eviction order.

        Chunks that the caller does not remove return to the queue when the generator is closed.
        """
        popped: list[HeapEntry] = []
        try:
            while self._heap:
                regular, priority, _, chunk = entry = heapq.heappop(self._heap)
                if self._entries.get(chunk) is not entry:
                    continue
                popped.append(entry)
                try:
                    yield chunk
                finally:
                    if regular and chunk not in self._entries:
                        self._clock = max(self._clock, priority)
        finally:
            for entry in popped:
                if self._entries.get(entry[-1]) is entry:
                    heapq.heappush(self._heap, entry)

    def _push(self, chunk: Chunk, regular: bool, priority: float) -> None:
        self._entries[chunk] = entry = regular, priority, next(self._tie_breakers), chunk
        heapq.heappush(self._heap, entry)
        if len(self._heap) > 4 * len(self._entries):
            self._heap = sorted(self._entries.values())
