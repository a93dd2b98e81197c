"""The host tier's own memory, apart from the pool."""

import weakref
from bisect import bisect
from collections import deque

import numpy as np
import torch
from numpy.typing import NDArray

from kvboost.cache.store.record import Bytes

MAX_SLAB_BYTES = 256 << 20  # pinning more at once would stall a step


class HostMemory:
    """Holds up to `budget` bytes of records."""

    def __init__(self, budget: int) -> None:
        self.total, self._used = budget, 0

    def store(self, record: Bytes) -> memoryview | None:
        if self._used + len(record) > self.total:
            return None
        self._used += len(record)
        return np.frombuffer(record, np.uint8).copy().data

    def read(self, handle: memoryview) -> Bytes:
        return handle

    def free(self, handle: memoryview) -> None:
        self._used -= len(handle)


class PinnedMemory:
    """Holds records in at most `budget` bytes of pinned memory, which a GPU reads directly.

    PyTorch rounds each pinned allocation up to a power of two. So this allocates slabs of such
    sizes as it needs them, and places each record in the first free range that is large enough.
    """

    def __init__(self, budget: int) -> None:
        self.total = self._unallocated = budget
        self._slabs: list[NDArray[np.uint8]] = []
        self._free: list[tuple[int, int, int]] = []  # slab, start and end, in order
        self._released: deque[tuple[int, int, int]] = deque()  # any thread may append

    def store(self, record: Bytes) -> memoryview | None:
        while self._released:
            self._merge(*self._released.popleft())
        size = len(record)
        fitting = (n for n, (_, start, end) in enumerate(self._free) if end - start >= size)
        if (number := next(fitting, None)) is None:
            if not self._add_slab(size):
                return None
            number = len(self._free) - 1
        slab, start, end = self._free[number]
        if start + size < end:
            self._free[number] = slab, start + size, end
        else:
            del self._free[number]
        array = self._slabs[slab][start : start + size]
        array[:] = np.frombuffer(record, np.uint8)
        weakref.finalize(array, self._released.append, (slab, start, start + size)).atexit = False
        return array.data

    def read(self, handle: memoryview) -> Bytes:
        return handle

    def free(self, handle: memoryview) -> None:
        """Do nothing: a range is reused once its last view is gone, since a reader may hold one."""

    def _add_slab(self, needed: int) -> bool:
        most = min(self._unallocated, max(MAX_SLAB_BYTES, 2 * needed))
        if most < needed or (size := 1 << most.bit_length() - 1) < needed:
            return False
        self._slabs.append(torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy())
        self._free.append((len(self._slabs) - 1, 0, size))
        self._unallocated -= size
        return True

    def _merge(self, slab: int, start: int, end: int) -> None:
        """Free a range, and join it with the free ones on each side."""
        free = self._free
        low = high = bisect(free, (slab, start, end))
        if low and (free[low - 1][0], free[low - 1][2]) == (slab, start):
            low, start = low - 1, free[low - 1][1]
        if high < len(free) and free[high][:2] == (slab, end):
            high, end = high + 1, free[high][2]
        free[low:high] = [(slab, start, end)]
