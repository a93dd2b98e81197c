"""Which snapshots of recurrent state are cached. Their bytes are in slots of the pool."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints


@dataclass(frozen=True)
class StoredSnapshot:
    structure: object
    slots: Ints
    size: int  # bytes


class SnapshotTable:
    """Snapshots by `last_slot`, the slot of the last token that the state has seen."""

    def __init__(self) -> None:
        self._by_last_slot: OrderedDict[int, StoredSnapshot] = OrderedDict()  # least recent first

    def __len__(self) -> int:
        return len(self._by_last_slot)

    def __contains__(self, last_slot: int) -> bool:
        return last_slot in self._by_last_slot

    @property
    def num_slots(self) -> int:
        return sum(len(snapshot.slots) for snapshot in self._by_last_slot.values())

    def add(self, last_slot: int, snapshot: StoredSnapshot) -> None:
        self._by_last_slot[last_slot] = snapshot

    def use(self, last_slot: int) -> StoredSnapshot:
        """Return a snapshot, and mark it as the most recently used."""
        self._by_last_slot.move_to_end(last_slot)
        return self._by_last_slot[last_slot]

    def resumable_length(self, slots: Ints) -> int:
        """Return the length of the longest prefix of `slots` that has a snapshot at its end."""
        return int(self._end_positions(slots).max(initial=-1)) + 1

    def slots_ending_in(self, slots: Ints) -> list[Ints]:
        return [self._by_last_slot[int(slots[at])].slots for at in self._end_positions(slots)]

    def move_to_cached(self, old: Ints, new: Ints) -> None:
        """Move snapshots from a sequence's slots to the cached slots of the same tokens."""
        for at in self._end_positions(old[: len(new)]):
            if int(new[at]) not in self._by_last_slot:
                self._by_last_slot[int(new[at])] = self._by_last_slot.pop(int(old[at]))

    def pop_ending_in(self, slots: Ints) -> list[StoredSnapshot]:
        last_slots = self._by_last_slot.keys() & slots.tolist() if self._by_last_slot else ()
        return [self._by_last_slot.pop(last_slot) for last_slot in last_slots]

    def pop_least_recent(self, pinned: Ints) -> StoredSnapshot | None:
        """Remove and return the least recently used snapshot whose last slot is not pinned."""
        last_slots = np.fromiter(self._by_last_slot, np.int32)
        unpinned = last_slots[~np.isin(last_slots, pinned)]
        return self._by_last_slot.pop(int(unpinned[0])) if len(unpinned) else None

    def _end_positions(self, slots: Ints) -> Ints:
        return np.flatnonzero(np.isin(slots, list(self._by_last_slot)))
