"""Pins and times to live."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from kvboost import checks
from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, Index


@dataclass(frozen=True)
class Retention:
    pin: bool = False
    ttl: float | None = None  # seconds

    @classmethod
    def checked(cls, pin: object, ttl: object) -> "Retention":
        seconds = None if ttl is None else checks.checked("ttl", ttl, checks.seconds)
        return cls(checks.checked("pin", pin, checks.flag), seconds)


class RetentionTracker:
    """The last terms given for a chunk hold, except that a pin is never cut short."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.pinned: set[Chunk] = set()
        self._pinned_slots: Ints | None = None
        self._due: list[tuple[float, int, Chunk]] = []
        self._turns = count()

    @property
    def pinned_slots(self) -> Ints:
        if self._pinned_slots is None:
            slots = [np.empty(0, np.int32), *(chunk.slots for chunk in self.pinned)]
            self._pinned_slots = np.unique(np.concatenate(slots))
        return self._pinned_slots

    def grant(self, chunks: Iterable[Chunk], terms: Retention) -> None:
        expires = time.time() + terms.ttl if terms.ttl else math.inf
        for chunk in chunks:
            chunk.seal()
            chunk.expires = max(expires, chunk.expires) if chunk.pinned else expires
            self.watch(chunk)
            if terms.pin:
                self._index.pin(chunk)
                self.pinned.add(chunk)
                self._pinned_slots = None

    def watch(self, chunk: Chunk) -> None:
        if chunk.expires < math.inf:
            heapq.heappush(self._due, (chunk.expires, next(self._turns), chunk))
        if len(self._due) > 4 * len(self._index):
            self._due = sorted(each for each in self._due if self._stands(each[0], each[-1]))

    def forget(self, chunk: Chunk) -> None:
        if chunk in self.pinned:
            self.pinned.remove(chunk)
            self._pinned_slots = None

    def expired(self) -> Iterator[Chunk]:
        while self._due and self._due[0][0] <= time.time():
            expires, _, chunk = heapq.heappop(self._due)
            if self._stands(expires, chunk):
                yield chunk

    def _stands(self, expires: float, chunk: Chunk) -> bool:
        return chunk.expires == expires and chunk in self._index
