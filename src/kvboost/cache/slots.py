"""The free list and the reference counts of the pool's slots. Only `KVCacheManager` uses them."""

import numpy as np

from kvboost.arrays import Ints


class SlotAllocator:
    """Hands out slots and counts their references. The slots of one call must be distinct.

    Freed slots are reused before untouched ones, so memory is touched only as it is needed.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # slots from this one on have never been handed out
        self._references = np.zeros(total, np.int32)
        self._freed = np.empty(total, np.int32)  # a stack
        self._freed_count = 0

    @property
    def num_free(self) -> int:
        return self._freed_count + self.total - self.touched

    def recycled_slots(self) -> Ints:
        """Return the free slots that were once in use, in ascending order."""
        return np.sort(self._freed[: self._freed_count])

    def take(self, count: int) -> Ints:
        """Return free slots with one reference each, in ascending order so that reads stream."""
        if count > self.num_free:
            raise RuntimeError(f"{count} slots were asked for, and {self.num_free} are free")
        reused = min(count, self._freed_count)
        self._freed_count -= reused
        old = np.sort(self._freed[self._freed_count :][:reused])
        new = np.arange(self.touched, self.touched + count - reused, dtype=np.int32)
        self.touched += len(new)
        slots = np.concatenate([old, new])
        self._references[slots] = 1
        return slots

    def share(self, slots: Ints) -> None:
        """Add one reference to each slot."""
        self._require_taken(slots)
        self._references[slots] += 1

    def release(self, slots: Ints) -> Ints:
        """Drop one reference to each slot, and return the slots that became free."""
        self._require_taken(slots)
        self._references[slots] -= 1
        freed: Ints = slots[self._references[slots] == 0]
        self._freed[self._freed_count :][: len(freed)] = freed
        self._freed_count += len(freed)
        return freed

    def _require_taken(self, slots: Ints) -> None:
        if not self._references[slots].all():
            raise RuntimeError("a slot was used after it was freed")
