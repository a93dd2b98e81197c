"""The state slots of the pool, which hold the recurrent state of running sequences and snapshots.

A forward pass reads a sequence's state from one slot and may write it to another after any row. So
a snapshot is taken and resumed from without a copy, and rejected draft tokens are undone by going
back to the state of the last accepted one.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.slots import SlotAllocator
from kvboost.cache.snapshots import SnapshotTable, StoredSnapshot
from kvboost.step import StateRows

NO_STATE = -1


class Target(NamedTuple):
    """A state that the pass in progress writes."""

    rows: int  # it is the state after this many of the sequence's rows in that pass
    slot: int
    is_snapshot: bool


@dataclass(eq=False)
class SequenceState:
    """A running sequence's state slots. Each mention of a slot holds one reference to it."""

    own: int  # reserved at admission, so that the sequence can always go on
    current: int  # the state after its computed rows: `own`, a snapshot, or none yet
    targets: list[Target] = field(default_factory=list)


class StateSlots:
    """Hands out state slots, and evicts snapshots to get them. It is part of the cache manager."""

    def __init__(
        self, total: int, snapshots: SnapshotTable, on_evict: Callable[[StoredSnapshot], None]
    ) -> None:
        self.total, self._snapshots, self._on_evict = total, snapshots, on_evict
        self._allocator = SlotAllocator(total)
        self._running: set[SequenceState] = set()

    @property
    def num_free(self) -> int:
        return self._allocator.num_free

    @property
    def num_available(self) -> int:
        """How many slots are free, or could be freed by eviction."""
        pinned = {int(snapshot.slots[0]) for snapshot in self._snapshots if snapshot.pinned}
        return self.total - len(pinned | self._in_use())

    def recycled_slots(self) -> Ints:
        return self._allocator.recycled_slots()

    def open(self, last_slot: int | None) -> SequenceState:
        """Start a sequence from the snapshot at `last_slot`, if any. A slot must be available."""
        start = NO_STATE if last_slot is None else int(self._snapshots.use(last_slot).slots[0])
        self._running.add(state := SequenceState(NO_STATE, self.share(start)))
        if (own := self.take()) is None:  # the available slot was that very snapshot's
            assert last_slot is not None
            self._on_evict(self._snapshots.pop(last_slot))
            own = start  # with the reference that the snapshot held
        state.own = own
        return state

    def plan(
        self, state: SequenceState, rows: int, drafts: int, snapshots: Collection[int]
    ) -> StateRows:
        """Choose where a pass over `rows` rows and `drafts` draft tokens writes the state.

        `snapshots` counts the rows before each snapshot that is due. If slots are short, an even
        share of them is taken. The caller has checked that there are slots for the draft tokens.
        """
        ends = [end for end in snapshots if end <= rows]
        if len(ends) + drafts > self.num_free and len(ends) > (room := self.num_available - drafts):
            ends = [ends[len(ends) * (number + 1) // room - 1] for number in range(room)]
        for end in [*ends, *range(rows + 1, rows + drafts + 1)]:
            slot = self.take()
            assert slot is not None
            state.targets.append(Target(end, slot, end in snapshots))
        if all(target.rows != rows for target in state.targets):
            state.targets.append(Target(rows, self.share(state.own), is_snapshot=False))
        state.targets.sort()
        targets = np.full(rows + drafts, NO_STATE, np.int32)
        for target in state.targets:
            targets[target.rows - 1] = target.slot
        return StateRows(state.current, targets)

    def advance(
        self, state: SequenceState, on_snapshot: Callable[[Target], None], rows: int
    ) -> None:
        """Go on from the state after the first `rows` rows of the pass that has just run."""
        while state.targets and state.targets[0].rows <= rows:
            target = state.targets.pop(0)
            self.release(state.current)
            state.current = target.slot
            if target.is_snapshot:
                on_snapshot(target)
            else:
                self.release(state.own)
                state.own = self.share(target.slot)

    def drop_targets(self, state: SequenceState) -> None:
        """Free the states after rows that were not accepted."""
        while state.targets:
            self.release(state.targets.pop().slot)

    def close(self, state: SequenceState) -> None:
        self.drop_targets(state)
        self.release(state.own)
        self.release(state.current)
        self._running.remove(state)

    def take(self) -> int | None:
        """Return a slot with one reference, or None if none is available."""
        if not self.num_free and (victim := self._snapshots.pop_least_worth(self._in_use())):
            self._on_evict(victim)
            self._allocator.release(victim.slots)
        return int(self._allocator.take(1)[0]) if self.num_free else None

    def share(self, slot: int) -> int:
        if slot != NO_STATE:
            self._allocator.share(np.array([slot]))
        return slot

    def release(self, slot: int) -> None:
        if slot != NO_STATE:
            self._allocator.release(np.array([slot]))

    def _in_use(self) -> set[int]:
        slots = {slot for state in self._running for slot in (state.own, state.current)}
        slots |= {target.slot for state in self._running for target in state.targets}
        return slots - {NO_STATE}
