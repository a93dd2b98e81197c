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
    """Snapshots by their anchor, which is the slot of the last token that the state has seen."""

    def __init__(self) -> None:
        self._by_anchor: OrderedDict[int, StoredSnapshot] = OrderedDict()  # least recent first

    def __len__(self) -> int:
        return len(self._by_anchor)

    def __contains__(self, anchor: int) -> bool:
        return anchor in self._by_anchor

    @property
    def num_slots(self) -> int:
        return sum(len(snapshot.slots) for snapshot in self._by_anchor.values())

    def add(self, anchor: int, snapshot: StoredSnapshot) -> None:
        self._by_anchor[anchor] = snapshot

    def use(self, anchor: int) -> StoredSnapshot:
        """Return a snapshot, and mark it as the most recently used."""
        self._by_anchor.move_to_end(anchor)
        return self._by_anchor[anchor]

    def resumable_length(self, slots: Ints) -> int:
        """Return the length of the longest prefix of `slots` that ends at an anchor."""
        return int(self._anchor_positions(slots).max(initial=-1)) + 1

    def slots_anchored_in(self, slots: Ints) -> list[Ints]:
        return [self._by_anchor[int(slots[at])].slots for at in self._anchor_positions(slots)]

    def reanchor(self, old: Ints, new: Ints) -> None:
        """Move snapshots from a sequence's slots to the cached slots of the same tokens."""
        for at in self._anchor_positions(old[: len(new)]):
            if int(new[at]) not in self._by_anchor:
                self._by_anchor[int(new[at])] = self._by_anchor.pop(int(old[at]))

    def pop_anchored_in(self, slots: Ints) -> list[StoredSnapshot]:
        anchors = self._by_anchor.keys() & slots.tolist() if self._by_anchor else ()
        return [self._by_anchor.pop(anchor) for anchor in anchors]

    def pop_least_recent(self, pinned: Ints) -> StoredSnapshot | None:
        """Remove and return the least recently used snapshot whose anchor is not pinned."""
        anchors = np.fromiter(self._by_anchor, np.int32)
        unpinned = anchors[~np.isin(anchors, pinned)]
        return self._by_anchor.pop(int(unpinned[0])) if len(unpinned) else None

    def _anchor_positions(self, slots: Ints) -> Ints:
        return np.flatnonzero(np.isin(slots, list(self._by_anchor)))
