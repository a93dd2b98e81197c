"""Which snapshots of recurrent state are cached, and which is worth least."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Optional

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.store.record import RecordHeader


class SnapshotPlace(IntEnum):
    """Where a snapshot was taken. The value is the relative chance that a prompt resumes there."""

    INTERVAL = 1
    MESSAGE_END = 2
    FORK = 4  # where prompts have diverged or resumed, or where a text ends


@dataclass(eq=False)
class StoredSnapshot:
    slots: Ints  # a state slot; for the Hugging Face fallback, token slots that hold its bytes
    place: SnapshotPlace
    header: RecordHeader | None = None  # of its record, if it is worth keeping in the tiers
    structure: object = None  # this and `size`, in bytes, are the fallback's
    size: int = 0
    pinned: bool = False
    # The table keeps the rest up to date.
    length: int = 0  # how many tokens the state has seen
    previous: Optional["StoredSnapshot"] = None  # the one before it in the same text
    used_at: int = 0  # by the table's clock
    is_removed: bool = False

    @property
    def worth(self) -> int:
        """The tokens of replay that it saves, weighted by its place, plus its recency."""
        previous = self.previous
        while previous and previous.is_removed:
            previous = previous.previous
        return self.used_at + self.place * (self.length - (previous.length if previous else 0))


class SnapshotTable:
    """Snapshots by `last_slot`, the slot of the last token that the state has seen.

    Eviction is greedy-dual: the snapshot of least worth goes, and the clock moves up to that worth.
    Its successor then saves more replay and gains worth, so an old text's snapshots thin out.
    """

    def __init__(self) -> None:
        self._by_last_slot: dict[int, StoredSnapshot] = {}
        self._clock = 0

    def __len__(self) -> int:
        return len(self._by_last_slot)

    def __iter__(self) -> Iterator[StoredSnapshot]:
        return iter(self._by_last_slot.values())

    def __contains__(self, last_slot: int) -> bool:
        return last_slot in self._by_last_slot

    def holds(self, state: int) -> bool:
        """Return whether a state slot is a snapshot already."""
        return any(snapshot.slots[0] == state for snapshot in self)

    def add(self, text_slots: Ints, snapshot: StoredSnapshot) -> None:
        """Add the snapshot of the state after the tokens in `text_slots`."""
        snapshot.previous = next(reversed(self.ending_in(text_slots)), None)
        snapshot.length, snapshot.used_at = len(text_slots), self._clock
        self._by_last_slot[int(text_slots[-1])] = snapshot

    def use(self, last_slot: int) -> StoredSnapshot:
        """Return a snapshot, and record that a prompt has resumed from it."""
        snapshot = self._by_last_slot[last_slot]
        snapshot.used_at, snapshot.place = self._clock, SnapshotPlace.FORK
        return snapshot

    def resumable_length(self, slots: Ints) -> int:
        """Return the length of the longest prefix of `slots` that has a snapshot at its end."""
        return int(self._end_positions(slots).max(initial=-1)) + 1

    def ending_in(self, slots: Ints) -> list[StoredSnapshot]:
        return [self._by_last_slot[int(slots[at])] for at in self._end_positions(slots)]

    def move_to_cached(self, old: Ints, new: Ints) -> None:
        """Move snapshots from a sequence's slots to the cached slots of the same tokens."""
        for at in self._end_positions(old[: len(new)]):
            if int(new[at]) not in self._by_last_slot:
                self._by_last_slot[int(new[at])] = self._by_last_slot.pop(int(old[at]))

    def pop(self, last_slot: int) -> StoredSnapshot:
        snapshot = self._by_last_slot.pop(last_slot)
        snapshot.is_removed = True
        return snapshot

    def pop_ending_in(self, slots: Ints) -> list[StoredSnapshot]:
        last_slots = self._by_last_slot.keys() & slots.tolist() if self._by_last_slot else ()
        return [self.pop(last_slot) for last_slot in last_slots]

    def pop_least_worth(self, in_use: Container[int] = ()) -> StoredSnapshot | None:
        """Remove the snapshot of least worth that is not pinned, and whose slot is not in use."""
        worths = {}
        for last_slot, snapshot in self._by_last_slot.items():
            while snapshot.previous and snapshot.previous.is_removed:  # so that they can be freed
                snapshot.previous = snapshot.previous.previous
            if not snapshot.pinned and int(snapshot.slots[0]) not in in_use:
                worths[last_slot] = snapshot.worth
        if not worths:
            return None
        victim = min(worths, key=worths.__getitem__)
        self._clock = max(self._clock, worths[victim])
        return self.pop(victim)

    def _end_positions(self, slots: Ints) -> Ints:
        return np.flatnonzero(np.isin(slots, list(self._by_last_slot)))
