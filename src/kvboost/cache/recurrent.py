"""The part of the cache manager that keeps snapshots of recurrent state.

A recurrent model cannot go back to an earlier token, so a prefix hit ends at the last snapshot in
it, and the rest is replayed. Snapshots have state slots of their own, and cannot crowd out KV. Only
those of the Hugging Face fallback, whose size is not known in advance, borrow token slots.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import ComputedKV, Prefix
from kvboost.cache.snapshots import SnapshotPlace, SnapshotTable, StoredSnapshot
from kvboost.cache.states import StateSlots
from kvboost.cache.storage import KVStorage, QuantState
from kvboost.cache.store.record import RecordHeader
from kvboost.cache.store.tier_client import LoadedRecord
from kvboost.step import Snapshot

if TYPE_CHECKING:
    from kvboost.cache.index import Lookup
    from kvboost.cache.manager import KVCacheManager, SlotTable


class RecurrentCache:
    """Ties snapshots to the cached text that they follow, in the pool and in the tiers."""

    def __init__(self, manager: "KVCacheManager") -> None:
        # A strong reference would keep the pool alive in a cycle.
        self._manager: KVCacheManager = weakref.proxy(manager)
        self._table = SnapshotTable()
        self.states = StateSlots(self._storage.num_states, self._table, self._demote)
        self.is_in_pool = bool(self._storage.num_states)  # False for the fallback

    @property
    def _storage(self) -> KVStorage:
        return self._manager.storage

    def resumable_length(self, prefix: Prefix) -> int:
        return self._table.resumable_length(prefix.slots)

    def pinned_slots(self) -> list[Ints]:
        """Return the token slots that pinned snapshots have borrowed."""
        return [] if self.is_in_pool else [x.slots for x in self._table if x.pinned]

    def stats(self) -> dict[str, int]:
        states = {"total_states": self.states.total, "free_states": self.states.num_free}
        return {"snapshots": len(self._table)} | (states if self.is_in_pool else {})

    # Running sequences.

    def open(self, table: "SlotTable") -> Snapshot | None:
        """Give a new table the state after its prefix. The fallback gets a copy of it instead."""
        last_slot = int(table.slots[-1]) if len(table.slots) else None
        if self.is_in_pool:
            table.state = self.states.open(last_slot)
        elif last_slot is not None:
            stored = self._table.use(last_slot)
            return Snapshot(stored.structure, self._storage.read_bytes(stored.slots, stored.size))
        return None

    def close(self, table: "SlotTable") -> None:
        if table.state:
            self.states.close(table.state)
            table.state = None

    def save(self, text_slots: Ints, state: int, place: SnapshotPlace) -> None:
        """Keep a state slot as the snapshot after the tokens in `text_slots`."""
        if int(text_slots[-1]) not in self._table and not self._table.holds(state):
            self._table.add(text_slots, StoredSnapshot(np.array([self.states.share(state)]), place))

    def save_copy(self, text_slots: Ints, snapshot: Snapshot, place: SnapshotPlace) -> None:
        """Keep a snapshot of the fallback, unless it would take half the pool."""
        size = len(snapshot.data)
        count = -(-size // self._storage.spec.bytes_per_token)
        if 2 * count > self._storage.num_slots:
            return
        self._manager.make_room(count)
        if int(text_slots[-1]) in self._table or (slots := self._manager.lend(count)) is None:
            return
        self._storage.write_bytes(slots, snapshot.data)
        self._table.add(text_slots, StoredSnapshot(slots, place, None, snapshot.structure, size))

    # Cached text.

    def cached_slots(self, kv: ComputedKV) -> Ints:
        """Return a sequence's slots, with cached ones in place of those that it has replayed.

        Texts that diverge then share the slot before that point, and with it the snapshot there.
        """
        cached = self._exact_slots(kv)
        return np.concatenate([cached, kv.slots[len(cached) :]])

    def move_to_cached(self, kv: ComputedKV) -> None:
        self._table.move_to_cached(kv.slots, self._exact_slots(kv))

    def pin(self, kv: ComputedKV) -> str | None:
        """Pin the snapshots that a repeat or a continuation of a text needs, or say why not."""
        wanted = self._table.ending_in(self._exact_slots(kv)[-2:])
        count = len({*wanted, *(snapshot for snapshot in self._table if snapshot.pinned)})
        if self.is_in_pool and count >= self.states.total:
            return (
                f"{count:,} snapshots would be pinned, but the cache has {self.states.total:,} "
                "state slots and a request needs one; pin less, or raise max_cache_bytes"
            )
        for snapshot in wanted:
            snapshot.pinned = True
        return None

    def set_expiry(self, kv: ComputedKV, expires: float) -> None:
        for snapshot in self._table.ending_in(self._exact_slots(kv)):
            snapshot.header = snapshot.header and replace(snapshot.header, expires=expires)

    def evict_from_token_slots(self) -> bool:
        """Evict one of the fallback's snapshots, and return whether there was one."""
        if victim := None if self.is_in_pool else self._table.pop_least_worth():
            self._manager.reclaim(victim.slots)
        return victim is not None

    def drop_ending_in(self, freed: Ints) -> None:
        for snapshot in self._table.pop_ending_in(freed):
            if self.is_in_pool:
                self.states.release(int(snapshot.slots[0]))
            else:
                self._manager.reclaim(snapshot.slots)

    # The tiers.

    def send_to_tiers(self, lookup: "Lookup", text: Ints, last_slot: int, expires: float) -> None:
        """Store the exact snapshot after `text`. It expires with its last token's KV, or sooner."""
        manager, snapshots = self._manager, self._table.ending_in(np.array([last_slot]))
        if not manager.tiers or not snapshots:
            return
        cached = manager.index.exact_prefix(lookup.namespace, text, lookup.offset)
        expires = min(expires, cached.chunks[-1].expires if len(cached) == len(text) else math.inf)
        header = manager.tiers.snapshot_header(lookup.namespace, text, lookup.offset, expires)
        if header:
            old = snapshots[0].header  # which stays if it is that of shared text
            is_own = not old or old.namespace_hash == header.namespace_hash
            snapshots[0].header = header if is_own else old
            manager.tiers.record_snapshot(header, int(snapshots[0].slots[0]))

    def store_loaded(self, lookup: "Lookup", records: Sequence[LoadedRecord]) -> None:
        """Cache the longest of the loaded snapshots that the KV in the pool reaches."""
        manager = self._manager
        slots = manager.exact_prefix(lookup).slots

        def length(header: RecordHeader) -> int:
            return header.position + 1 - lookup.offset

        usable = [loaded for loaded in records if length(loaded.header) <= len(slots)]
        if not (loaded := max(usable, key=lambda x: x.header.position, default=None)):
            return
        slots = slots[: length(loaded.header)]
        if int(slots[-1]) in self._table or (state := self.states.take()) is None:
            return
        self._storage.write_state(state, loaded.kv.data)
        self._table.add(slots, StoredSnapshot(np.array([state]), SnapshotPlace.FORK, loaded.header))
        if manager.tiers.codec.lossy:  # the state may have been computed after quantized KV
            manager.quant_state[slots[-1]] = manager.quant_state[slots[-1]] or QuantState.INHERITED

    def demote_ending_in(self, slots: Ints) -> None:
        for snapshot in self._table.ending_in(slots):
            self._demote(snapshot)

    def _demote(self, snapshot: StoredSnapshot) -> None:
        if snapshot.header:
            self._manager.tiers.demote_snapshot(snapshot.header, int(snapshot.slots[0]))

    def _exact_slots(self, kv: ComputedKV) -> Ints:
        index = self._manager.index
        return index.exact_prefix(kv.namespace, kv.tokens[: kv.num_exact], kv.offset).slots
