"""Who may use which slot."""

from collections.abc import Callable

import numpy as np

from kvboost.arrays import Ints


class SlotAllocator:
    """A slot is free when nothing refers to it. The slots of one call must be distinct.

    Freed slots are used again before untouched ones, so memory is touched only as it is needed.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._references = np.zeros(total, np.int32)
        self._freed = np.empty(total, np.int32)  # a stack
        self._freed_count = 0
        self.touched = 0  # slots from here on were never handed out
        self.on_free: Callable[[Ints], None] | None = None

    @property
    def free(self) -> int:
        return self._freed_count + self.total - self.touched

    def freed(self) -> Ints:
        """The free slots that were once in use, ascending."""
        return np.sort(self._freed[: self._freed_count])

    def take(self, count: int) -> Ints:
        """Free slots with one reference each, ascending so that reading them streams."""
        if count > self.free:
            raise RuntimeError(f"{count} slots were asked for, and {self.free} are free")
        reused = min(count, self._freed_count)
        self._freed_count -= reused
        old = np.sort(self._freed[self._freed_count :][:reused])
        new = np.arange(self.touched, self.touched + count - reused, dtype=np.int32)
        self.touched += len(new)
        slots = np.concatenate([old, new])
        self._references[slots] = 1
        return slots

    def share(self, slots: Ints) -> None:
        self._require_taken(slots)
        self._references[slots] += 1

    def release(self, slots: Ints) -> None:
        self._require_taken(slots)
        self._references[slots] -= 1
        freed = slots[self._references[slots] == 0]
        self._freed[self._freed_count :][: len(freed)] = freed
        self._freed_count += len(freed)
        if self.on_free:
            self.on_free(freed)

    def _require_taken(self, slots: Ints) -> None:
        if not self._references[slots].all():
            raise RuntimeError("a slot was used after it was freed")
