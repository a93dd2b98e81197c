"""Retention policies: pins and times to live."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np

from kvboost import checks
from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, Index


@dataclass(frozen=True)
class Retention:
    """How long warmed text stays cached."""

    pin: bool = False
    ttl: float | None = None  # seconds

    @classmethod
    def checked(cls, pin: object, ttl: object) -> Self:
        """Build a policy from a caller's values, or raise `OptionError`."""
        seconds = None if ttl is None else checks.checked("ttl", ttl, checks.seconds)
        return cls(checks.checked("pin", pin, checks.flag), seconds)


class RetentionTracker:
    """Tracks which chunks are pinned and when chunks expire.

    The last policy applied to a chunk holds, except that a pinned chunk's life is never shortened.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self.pinned: set[Chunk] = set()
        self._pinned_slots: Ints | None = None
        self._expiries: list[tuple[float, int, Chunk]] = []  # a heap, with outdated entries too
        self._tie_breakers = count()

    @property
    def pinned_slots(self) -> Ints:
        if self._pinned_slots is None:
            slots = [np.empty(0, np.int32), *(chunk.slots for chunk in self.pinned)]
            self._pinned_slots = np.unique(np.concatenate(slots))
        return self._pinned_slots

    def apply(self, chunks: Iterable[Chunk], retention: Retention) -> None:
        expires = time.time() + retention.ttl if retention.ttl else math.inf
        for chunk in chunks:
            chunk.seal()
            chunk.expires = max(expires, chunk.expires) if chunk.pinned else expires
            self.track(chunk)
            if retention.pin:
                self._index.pin(chunk)
                self.pinned.add(chunk)
                self._pinned_slots = None

    def track(self, chunk: Chunk) -> None:
        """Note when the chunk expires, if it ever does."""
        if chunk.expires < math.inf:
            heapq.heappush(self._expiries, (chunk.expires, next(self._tie_breakers), chunk))
        if len(self._expiries) > 4 * len(self._index):
            self._expiries = sorted(x for x in self._expiries if self._is_current(x[0], x[-1]))

    def forget(self, chunk: Chunk) -> None:
        if chunk in self.pinned:
            self.pinned.remove(chunk)
            self._pinned_slots = None

    def pop_expired(self) -> Iterator[Chunk]:
        while self._expiries and self._expiries[0][0] <= time.time():
            expires, _, chunk = heapq.heappop(self._expiries)
            if self._is_current(expires, chunk):
                yield chunk

    def _is_current(self, expires: float, chunk: Chunk) -> bool:
        return chunk.expires == expires and chunk in self._index
