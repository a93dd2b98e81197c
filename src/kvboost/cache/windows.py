"""Lets a token give up the KV of its sliding-window layers, and keep that of the other layers.

Such a token is **trimmed**. It takes only part of a slot's bytes, so a pool can hold more tokens
than it has whole slots. The slots in tables and chunks are then logical ones. Each maps to a
physical slot in the full-attention layers and, unless it is trimmed, to one in the windowed layers.

The two kinds of layer share one budget. Both have address space for all of it, and a physical slot
takes memory only once it is written. If one kind needs memory that the other has touched, the
other's KV is compacted and its pages are given back.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints, runs
from kvboost.cache.index import MIN_MATCH_TOKENS, Match
from kvboost.cache.spec import KVCacheSpec
from kvboost.step import Segment

UNMAPPED = -1
MAX_TOKENS_PER_SLOT = 16  # bounds the number of logical slots, if nearly all layers are windowed
MIN_STEP_ROWS = 32  # a long sequence always has room to prefill this many rows in a step


@dataclass(frozen=True)
class WindowCosts:
    """What a token costs, in bytes of the budget."""

    window: int  # the longest of any layer
    whole_bytes: int
    trimmed_bytes: int

    @classmethod
    def of(cls, spec: KVCacheSpec) -> Self:
        full_bytes = spec.bytes_per_token - spec.windowed_bytes_per_token
        least = -(-spec.bytes_per_token // MAX_TOKENS_PER_SLOT)
        window = max(layer.sliding_window or 0 for layer in spec.layers)
        return cls(window, spec.bytes_per_token, max(full_bytes, least))

    @property
    def min_whole_tokens(self) -> int:
        """How many whole tokens a long sequence needs in order to go on."""
        return self.window + MIN_STEP_ROWS

    def bytes_for(self, tokens: int, whole: int) -> int:
        """Return the cost of `tokens` trimmed tokens, and of making `whole` tokens whole."""
        return tokens * self.trimmed_bytes + whole * (self.whole_bytes - self.trimmed_bytes)

    def slots_for(self, tokens: int, whole: int) -> int:
        """Return the same cost in whole slots."""
        return -(-self.bytes_for(tokens, whole) // self.whole_bytes)

    def slots_for_sequence(self, tokens: int) -> int:
        return self.slots_for(tokens, min(tokens, self.min_whole_tokens))

    def longest_sequence(self, num_slots: int) -> int:
        spare = num_slots * self.whole_bytes - self.bytes_for(0, self.min_whole_tokens)
        return max(num_slots, spare // self.trimmed_bytes)


class SlotMap:
    """The physical slots of one kind of layer. Several logical slots may share one."""

    def __init__(self, num_logical: int, capacity: int, slot_bytes: int, window: int = 0) -> None:
        self.capacity, self.slot_bytes, self.window = capacity, slot_bytes, window
        self.physical = np.full(num_logical, UNMAPPED, np.int32)
        self.touched = 0  # physical slots from this one on take no memory
        self.num_used = 0
        self._references = np.zeros(capacity, np.int32)

    def clear(self) -> None:
        self.physical[:], self._references[:], self.num_used = UNMAPPED, 0, 0

    def of(self, slots: Ints) -> Ints:
        """Return the physical slots of logical ones, which must all have one."""
        physical: Ints = self.physical[slots]
        if (physical == UNMAPPED).any():
            raise RuntimeError("KV was used after it was trimmed or freed")
        return physical

    def table_of(self, segment: Segment) -> Ints:
        """Return a segment's physical slot table.

        Entries that its rows do not see get the first row's slot, since the kernels may read masked
        entries and need them to be finite.
        """
        first, last = int(segment.index[0]), int(segment.index[-1])
        seen = slice(max(0, first - self.window + 1) if self.window else 0, last + 1)
        table = np.full_like(segment.table, self.physical[segment.table[first]])
        table[seen] = self.of(segment.table[seen])
        return table

    def touched_after(self, count: int) -> int:
        """Return what `touched` would be once `count` more slots are assigned."""
        return max(self.touched, self.num_used + count)

    def assign(self, slots: Ints) -> None:
        self.touched = self.touched_after(len(slots))
        free = np.flatnonzero(self._references[: self.touched] == 0)[: len(slots)]
        self.physical[slots], self._references[free] = free, 1
        self.num_used += len(slots)

    def share(self, slots: Ints, sources: Ints) -> None:
        self.physical[slots] = self.physical[sources]
        np.add.at(self._references, self.physical[slots], 1)

    def release(self, slots: Ints) -> None:
        """Drop the references of logical slots. They stay mapped, so their KV can still be read."""
        held = self.physical[slots]
        np.subtract.at(self._references, held := held[held != UNMAPPED], 1)
        self.num_used -= len(np.unique(held[self._references[held] == 0]))

    def compact(self) -> tuple[Ints, Ints]:
        """Renumber the highest physical slots into the gaps, and return the old and new numbers."""
        used, references = self.num_used, self._references
        old = used + np.flatnonzero(references[used : self.touched])
        new = np.flatnonzero(references[:used] == 0)
        references[new], references[old], self.touched = references[old], 0, used
        moved = np.flatnonzero(self.physical >= used)
        self.physical[moved] = new[np.searchsorted(old, self.physical[moved])]
        return old, new


class WindowedSlots:
    """The slot maps of a pool whose tokens can be trimmed. Only the cache manager changes them.

    `relocate` must copy a map's KV from old to new physical slots, and free the memory of those
    from `touched` on.
    """

    def __init__(
        self, spec: KVCacheSpec, num_slots: int, relocate: Callable[[SlotMap, Ints, Ints], None]
    ) -> None:
        self.costs, self._relocate = WindowCosts.of(spec), relocate
        self._budget = num_slots * spec.bytes_per_token
        self.num_logical = logical = min(self._budget // self.costs.trimmed_bytes, 2**31 - 1)
        windowed_bytes = spec.windowed_bytes_per_token
        self.unwindowed = SlotMap(logical, logical, spec.bytes_per_token - windowed_bytes)
        self.windowed = SlotMap(logical, num_slots, windowed_bytes, self.costs.window)
        self.lock = threading.Lock()  # held while KV is relocated, and while other threads read it
        self._released: list[Ints] = []

    @property
    def free_bytes(self) -> int:
        return self._budget - self.costs.bytes_for(self.unwindowed.num_used, self.windowed.num_used)

    def is_trimmed(self, slots: Ints) -> NDArray[np.bool_]:
        trimmed: NDArray[np.bool_] = self.windowed.physical[slots] == UNMAPPED
        return trimmed

    def whole_slots_in(self, slots: Ints) -> int:
        """Return what distinct logical slots cost together, in whole slots."""
        windowed = np.unique(self.windowed.physical[slots[~self.is_trimmed(slots)]])
        return self.costs.slots_for(len(slots), len(windowed))

    def resumable_length(self, slots: Ints, allows_trimmed: bool) -> int:
        """Return the length of the longest prefix whose next token would see nothing trimmed."""
        ends = np.append(np.flatnonzero(self.is_trimmed(slots)), len(slots))
        resumable = ends[1:][np.diff(ends) >= self.costs.window]
        return int(resumable[-1] if allows_trimmed and len(resumable) else ends[0])

    def whole_parts(self, matches: list[Match]) -> list[Match]:
        """Return the parts of matches that have no trimmed token, since only those can be moved."""
        return [
            match.part(first, first + count)
            for match in matches
            for _, first, count in runs(np.flatnonzero(~self.is_trimmed(match.slots)))
            if count >= MIN_MATCH_TOKENS
        ]

    def clear(self) -> None:
        self.unwindowed.clear()
        self.windowed.clear()
        self._released.clear()

    def take(self, slots: Ints, trimmed: bool) -> None:
        """Give new logical slots their physical ones."""
        if self.costs.bytes_for(len(slots), 0 if trimmed else len(slots)) > self.free_bytes:
            raise RuntimeError(f"{len(slots)} slots do not fit in {self.free_bytes} free bytes")
        self._assign(self.unwindowed, slots)
        if not trimmed:
            self._assign(self.windowed, slots)

    def make_whole(self, slots: Ints) -> int:
        """Give trimmed slots windowed KV, as far as there is room, and return how many got it."""
        slots = slots[: self.free_bytes // self.costs.bytes_for(0, 1)]
        self._assign(self.windowed, slots)
        return len(slots)

    def restore(self, old: Ints, new: Ints) -> tuple[Ints, Ints]:
        """Let trimmed slots share the windowed KV of new ones with the same tokens. Return both."""
        restored = self.is_trimmed(old) & ~self.is_trimmed(new)
        self.windowed.share(old[restored], new[restored])
        return old[restored], new[restored]

    def _assign(self, kind: SlotMap, slots: Ints) -> None:
        other = self.windowed if kind is self.unwindowed else self.unwindowed
        needed = kind.touched_after(len(slots)) * kind.slot_bytes
        if needed + other.touched * other.slot_bytes > self._budget:
            self.compact(other)
        kind.assign(slots)

    def compact(self, kind: SlotMap) -> None:
        with self.lock:
            self._relocate(kind, *kind.compact())

    def trim(self, slots: Ints) -> None:
        self.windowed.release(slots)
        self.windowed.physical[slots] = UNMAPPED

    def release(self, slots: Ints) -> None:
        """Free logical slots. As in any pool, their KV can be read until slots are next taken."""
        if len(slots):
            self.unwindowed.release(slots)
            self.windowed.release(slots)
            self._released.append(slots)

    def unmap_released(self, before: Callable[[Ints], None]) -> None:
        """Forget where the KV of freed slots is. `before` gets a last chance to read it.

        This must precede anything that assigns or moves physical slots.
        """
        if self._released:
            before(slots := np.concatenate(self._released))
            self.unwindowed.physical[slots] = self.windowed.physical[slots] = UNMAPPED
            self._released.clear()
