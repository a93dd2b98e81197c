"""Which chunk goes next.

Every policy is GreedyDual (Young, 1994): a chunk's rank is the clock at its last use plus its
worth, and the clock is the rank of the last chunk evicted. So what was once worth much ages out.
"""

import heapq
from collections.abc import Callable, Generator, Sequence
from itertools import count

import numpy as np

from kvboost.cache.index.chunks import COPY, Chunk
from kvboost.options import Eviction

DOUBLE_COST = 32_000  # the position at which attention doubles a token's cost, in an 8B model

# What a use adds, where being stored is worth 1. A passage that was retrieved twice will be again,
# for a long time; a prefix is mostly a conversation, which ends.
PREFIX_USE, MOVED_USE = 1, 16


def _saving(chunk: Chunk) -> float:
    """The work that a chunk is likely to save, for each slot that it takes."""
    useful = np.count_nonzero(chunk.movable != COPY) / len(chunk.slots)
    demand = PREFIX_USE * chunk.uses + MOVED_USE * chunk.moves
    return useful * (1 + demand * (1 + chunk.position / DOUBLE_COST))


WORTH: dict[Eviction, Callable[[Chunk], float]] = {
    Eviction.AUTO: _saving,
    Eviction.LRU: lambda chunk: 0,
    Eviction.FREQUENCY: lambda chunk: 1 + chunk.uses + chunk.moves,
    # Keys of a small norm draw the most attention (Devoto et al., arXiv 2406.11430).
    Eviction.IMPORTANCE: lambda chunk: 1 / (1 + chunk.key_norm),
}

Place = tuple[bool, float, int, Chunk]  # whether it is more than spare, its rank, and its turn


class Order:
    """Spare chunks, such as copies that can be made again, go before all else."""

    def __init__(self, policy: Eviction) -> None:
        self._worth, self._keeps_parents = WORTH[policy], policy is Eviction.AUTO
        self._entries: dict[Chunk, Place] = {}
        self._heap: list[Place] = []  # may also hold places that were given up
        self._clock, self._turns = 0.0, count()

    def add(self, chunk: Chunk, *, spare: bool) -> None:
        self._put(chunk, not spare, self._clock + self._worth(chunk))

    def remove(self, chunk: Chunk) -> None:
        del self._entries[chunk]

    def renew(self, chunks: Sequence[Chunk], *, chain: bool) -> None:
        """A text's end is renewed first, so that among equals it goes first.

        In a `chain`, each serves only after those before it, so `auto` lets none outlast them.
        """
        least = 0.0
        for chunk in reversed(chunks):
            if place := self._entries.get(chunk):
                rank = max(least, self._clock + self._worth(chunk))
                self._put(chunk, place[0] or (chain and not chunk.lineage), rank)
                least = rank if chain and self._keeps_parents else 0

    def victims(self) -> Generator[Chunk, None, None]:
        """In order. Those that the caller does not remove keep their places, once it is closed."""
        passed: list[Place] = []
        try:
            while self._heap:
                kept, rank, _, chunk = place = heapq.heappop(self._heap)
                if self._entries.get(chunk) is not place:
                    continue
                passed.append(place)
                try:
                    yield chunk
                finally:
                    if kept and chunk not in self._entries:
                        self._clock = max(self._clock, rank)
        finally:
            for place in passed:
                if self._entries.get(place[-1]) is place:
                    heapq.heappush(self._heap, place)

    def _put(self, chunk: Chunk, kept: bool, rank: float) -> None:
        self._entries[chunk] = place = kept, rank, next(self._turns), chunk
        heapq.heappush(self._heap, place)
        if len(self._heap) > 4 * len(self._entries):
            self._heap = sorted(self._entries.values())
