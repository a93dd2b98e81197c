"""The KV cache manager, which is the only owner of the slots' reference counts.

Four things hold references: the slot table of a running sequence, a chunk in the index, a snapshot
of the Hugging Face fallback, and a quantized record that the host tier keeps in the pool. A slot is
freed in `KVCacheManager._release`, when its last holder lets go. So a finished sequence's KV stays
in the pool for as long as a chunk holds it, and evicting that chunk is what frees it. State slots
are counted in `states.py`, and the physical slots of a model with sliding windows in `windows.py`.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.departures import Departures
from kvboost.cache.index import (
    SHARED,
    Change,
    Chunk,
    Chunker,
    ChunkRange,
    ComputedKV,
    Index,
    Lookup,
    Match,
    Namespace,
    Prefix,
    merge_matches,
)
from kvboost.cache.recurrent import RecurrentCache
from kvboost.cache.retention import Retention, RetentionTracker
from kvboost.cache.slots import SlotAllocator
from kvboost.cache.spec import HostKV
from kvboost.cache.states import SequenceState
from kvboost.cache.storage import KVStorage, QuantState
from kvboost.cache.store.tier_client import LoadedRecord
from kvboost.cache.store.tiered import TieredStore
from kvboost.cache.turns import TurnMarks
from kvboost.errors import BudgetError
from kvboost.options import Eviction, Generation, Options
from kvboost.results import MissReason

RESERVE = 256 << 20  # bytes of host memory that the cache shrinks to keep free


@dataclass(eq=False)
class SlotTable:
    """A running sequence's slot for each position: a block table with blocks of one token.

    Only the manager changes it. A sequence writes only to slots that were allocated for it, and
    they are shared with others only once their KV is final.
    """

    slots: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    move_sources: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # held until copied
    quant_state: QuantState = QuantState.NONE  # of the KV that the sequence will compute
    state: SequenceState | None = None  # if the pool holds the model's recurrent state


class KVCacheManager:
    """Allocates slots to sequences, caches their KV, and evicts to stay within the budgets."""

    def __init__(
        self,
        storage: KVStorage,
        chunker: Chunker,
        options: Options,
        needs_snapshots: bool = False,
        open_tiers: Callable[["KVCacheManager"], TieredStore] | None = None,
    ) -> None:
        self.storage, self._needs_snapshots = storage, needs_snapshots
        self.num_slots, self._max_chunks = storage.num_slots, options.max_chunks
        self.windows = storage.windows
        self._num_logical = self.windows.num_logical if self.windows else self.num_slots
        self.quant_state = np.zeros(self._num_logical, np.uint8)  # each slot's `QuantState`
        self.turns, self._evictions = TurnMarks(self._num_logical), 0
        self._start_empty(Index(chunker, options.eviction))
        self.tiers = open_tiers(self) if open_tiers else TieredStore.empty(storage)

    def _start_empty(self, index: Index) -> None:
        self.index, self._retention = index, RetentionTracker(index)
        self._allocator = SlotAllocator(self._num_logical)
        if self.windows:
            self.windows.clear()
        self.recurrent = RecurrentCache(self) if self._needs_snapshots else None
        self._tables: set[SlotTable] = set()
        self._num_lent, self.departures = 0, Departures()

    # Lookups, which change nothing.

    @property
    def num_free(self) -> int:
        """How many whole slots are free."""
        if self.windows:
            return self.windows.free_bytes // self.storage.spec.bytes_per_token
        return self._allocator.num_free

    @property
    def pinned_slots(self) -> Ints:
        """The slots of pinned text and of its snapshots, which eviction cannot free."""
        text = self._retention.pinned_slots
        return np.concatenate([text, *self.recurrent.pinned_slots()]) if self.recurrent else text

    def exact_prefix(self, lookup: Lookup) -> Prefix:
        """Return the longer of the tenant's own exact prefix and the shared one."""
        return max(self.exact_prefixes(lookup), key=len)

    def exact_prefixes(self, lookup: Lookup) -> list[Prefix]:
        return [self.index.exact_prefix(x, lookup.tokens, lookup.offset) for x in lookup.namespaces]

    def usable_part(self, prefix: Prefix, lookup: Lookup) -> Prefix:
        """Cut a prefix to `max_prefix`, and back to its last snapshot or untrimmed window."""
        prefix = self.up_to_last_window(prefix.cut(lookup.max_prefix), lookup)
        return prefix.cut(self.recurrent.resumable_length(prefix)) if self.recurrent else prefix

    def up_to_last_window(self, prefix: Prefix, lookup: Lookup) -> Prefix:
        """Cut a prefix to the last position whose whole sliding window is still cached."""
        if not self.windows:
            return prefix
        return prefix.cut(self.windows.resumable_length(prefix.slots, lookup.allows_trimmed))

    def moved_matches(self, lookup: Lookup, start: int) -> list[Match]:
        """Find cached text at any offset of the tokens from `start` on."""
        if not lookup.allows_moved:
            return []
        matches, *shared = (
            self.index.moved_matches(each, lookup.tokens, start) for each in lookup.namespaces
        )
        matches = merge_matches(matches + shared[0]) if any(shared) else matches
        return self.windows.whole_parts(matches) if self.windows else matches

    # The slots of running sequences.

    def open_table(
        self, prefix: Ints, move_sources: Ints | None, quant_state: QuantState
    ) -> SlotTable:
        """Start a table that shares the cached `prefix`, and protect the sources of its move."""
        table = SlotTable(
            prefix, prefix[:0] if move_sources is None else np.unique(move_sources), quant_state
        )
        self._allocator.share(table.move_sources)
        self._allocator.share(table.slots)
        self._tables.add(table)
        return table

    def extend(self, table: SlotTable, count: int, trimmed: bool = False) -> None:
        """Append `count` fresh slots, evicting if need be. The caller has checked that they fit."""
        self.make_room(
            self.windows.costs.slots_for(count, 0) if self.windows and trimmed else count
        )
        table.slots = np.concatenate([table.slots, self._take(count, table.quant_state, trimmed)])

    def make_whole(self, slots: Ints) -> int:
        """Make trimmed slots whole, from the first on while there is room, and return how many."""
        assert self.windows
        self.windows.unmap_released(self._before_overwrite)
        return self.windows.make_whole(slots)

    def trim(self, slots: Ints) -> None:
        """Free the windowed KV of slots, for all their holders. No sequence may need it."""
        assert self.windows
        self._before_overwrite(slots)
        self.windows.trim(slots)

    def truncate(self, table: SlotTable, length: int) -> None:
        if length < len(table.slots):
            table.slots, dropped = table.slots[:length], table.slots[length:]
            self._release(dropped)

    def release_move_sources(self, table: SlotTable) -> None:
        table.move_sources, sources = table.move_sources[:0], table.move_sources
        self._release(sources)

    def free(self, table: SlotTable) -> None:
        """Drop all of a sequence's references. Slots that chunks also hold stay cached."""
        self.truncate(table, 0)
        self.release_move_sources(table)
        self._tables.discard(table)
        if self.recurrent:
            self.recurrent.close(table)

    # Cached KV.

    def store(
        self,
        kv: ComputedKV,
        retention: Retention | None = None,
        keep: Generation | None = None,
        expendable_from: int | None = None,
    ) -> int:
        """Cache a sequence's KV, and return how many new chunks stayed.

        `keep` gives the request's `keep_tokens` and `keep_seconds`. If a pin would pass
        `max_chunks` or take the last state slot, the text is cached unpinned and `BudgetError` is
        raised. Chunks from the position `expendable_from` on are evicted first.
        """
        self._restore_windows(kv)  # also now, since the text may diverge inside a cached chunk
        if self.recurrent:
            change = self.index.insert(replace(kv, slots=self.recurrent.cached_slots(kv)))
            self.recurrent.move_to_cached(kv)
        else:
            change = self.index.insert(kv)
        self._apply_index_change(change)
        self._restore_windows(kv)
        if expendable_from is not None:
            self.index.make_expendable([x for x in change.path if x.position >= expendable_from])
        if keep:
            for chunk in (chunk for chunk in change.path if chunk.position < keep.keep_tokens):
                chunk.kept_until = max(chunk.kept_until, time.time() + keep.keep_seconds)
        refusal = self._apply_retention(kv, change.path, retention) if retention else None
        self.tiers.record_use(change.path)
        if retention and change.path:
            self.tiers.set_expiry(kv, change.path[-1].expires)
            if self.recurrent:
                self.recurrent.set_expiry(kv, change.path[-1].expires)
        self.enforce_max_chunks()
        if refusal:
            raise BudgetError(refusal)
        return sum(chunk in self.index for chunk in change.added)

    def store_loaded_prefix(
        self, lookup: Lookup, prefix: Ints, parts: list[HostKV], expires: float
    ) -> Ints:
        """Cache KV from a tier that continues an exact prefix, and return the longer prefix."""
        with self._holding_loaded(parts) as fresh:
            slots = np.concatenate([prefix, fresh])
            tokens, copied = lookup.tokens[: len(slots)], np.zeros(len(slots), np.bool_)
            kv = ComputedKV(
                lookup.namespace, tokens, slots, len(slots), copied, None, lookup.offset
            )
            change = self.index.insert(kv)
            for chunk in change.added:
                if chunk.slots[-1] in fresh:
                    self._mark_loaded(chunk, expires)
            self._apply_index_change(change)
            self._restore_windows(kv)
        return self.index.exact_prefix(lookup.namespace, tokens, lookup.offset).slots

    def store_loaded_chunk(self, namespace: Namespace, loaded: LoadedRecord) -> None:
        """Cache one record from a tier, as a source of moved text."""
        with self._holding_loaded([loaded.kv]) as fresh:
            chunk = loaded.header.chunk(namespace, fresh)
            self._mark_loaded(chunk, loaded.header.expires)
            self._apply_index_change(self.index.insert_loaded(chunk))

    def record_hit(
        self, prefix: Prefix, moved: Sequence[ChunkRange], lookup: Lookup | None = None
    ) -> None:
        """Raise the eviction priority of the chunks that a request reuses, here and in the tiers.

        A tenant's prefix may be its copy of shared text, which then counts as used too.
        """
        self.index.record_hit(prefix.chunks, moved)
        shared = (
            self.exact_prefix(lookup.shared).chunks if lookup and lookup.shared and prefix else ()
        )
        if shared and shared[0] is not prefix.chunks[0]:
            self.index.record_hit(shared)
        if others := [*shared, *dict.fromkeys(chunk for chunk, _, _ in moved)]:
            self.tiers.record_use(others)  # the request's own text is marked when it is stored

    def lend(self, count: int) -> Ints | None:
        """Lend free slots for a quantized record or a snapshot, or return None if too few are."""
        if count > self.num_free:
            return None
        self._num_lent += count
        return self._take(count)

    def reclaim(self, slots: Ints) -> None:
        """Take back slots from `lend`."""
        self._num_lent -= len(slots)
        self._release(slots)

    def quantize(self, namespace: Namespace) -> None:
        """Replace a namespace's KV by what a lossy tier would return, to measure that loss."""
        codec = self.tiers.codec
        for chunk in self.index if codec.lossy else ():
            intact = self.quant_state[chunk.slots] != QuantState.QUANTIZED
            is_whole = not (self.windows and self.windows.is_trimmed(chunk.slots).any())
            if chunk.namespace == namespace and is_whole and intact.any():
                self._before_overwrite(chunk.slots)
                data = memoryview(codec.encode(self.storage.read(chunk.slots), chunk.position))
                kv = codec.decode(data, len(chunk.slots), chunk.position)
                self.storage.write(chunk.slots[intact], kv[:, :, :, intact])
                self.quant_state[chunk.slots] = QuantState.QUANTIZED

    # Eviction.

    def make_room(self, count: int, protect: Sequence[Ints] = (), *, demote: bool = True) -> None:
        """Evict until `count` slots are free, or nothing is left to evict.

        Chunks go first, except those whose slots are all in use or in `protect`. Quantized records
        follow, since they hold more tokens for their size, and the fallback's snapshots go last.
        """
        if self.num_free >= count:
            return
        in_use = np.zeros(self._allocator.touched, np.bool_)
        for table in self._tables:
            in_use[table.slots] = in_use[table.move_sources] = True
        for slots in protect:
            in_use[slots] = True
        with closing(self._victims()) as victims:
            for chunk in victims:
                if not in_use[chunk.slots].all():
                    self._evict(chunk, demote)
                if self.num_free >= count:
                    return
        while self.num_free < count and self._num_lent and self.tiers.drop_oldest_host_record():
            pass
        while self.num_free < count and self.recurrent and self.recurrent.evict_from_token_slots():
            pass

    def relieve_memory_pressure(self, count: int, protect: Sequence[Ints] = ()) -> None:
        """Shrink the cache if filling `count` more slots would leave the host short of memory."""
        slot_bytes = self.storage.spec.bytes_per_token

        def shortfall() -> int:
            free = self.storage.free_host_memory()
            return 0 if free is None else RESERVE + count * slot_bytes - free

        if (missing := shortfall()) > 0:
            self.shrink(-(-missing // slot_bytes), protect)
            while shortfall() > 0 and self.tiers.drop_oldest_host_record():
                pass

    def shrink(self, count: int, protect: Sequence[Ints] = ()) -> None:
        """Evict `count` more slots, and give the memory of all free slots back to the system."""
        self.make_room(self.num_free + count, protect, demote=False)
        free = self._allocator.recycled_slots()
        if self.storage.free_host_memory() is not None:  # only host memory loses its contents
            self._before_overwrite(free)
        if self.windows:
            self.windows.unmap_released(self._before_overwrite)
        states = self.recurrent.states.recycled_slots() if self.recurrent else free[:0]
        self.storage.release_memory(free, states)

    def enforce_max_chunks(self) -> None:
        with closing(self._victims()) as victims:
            while self._max_chunks and len(self.index) > self._max_chunks:
                self._evict(next(victims), demote=True)

    def drop_expired(self) -> None:
        for chunk in self._retention.pop_expired():
            self.departures.add(chunk, MissReason.EXPIRED)
            self._drop(chunk)
        self.tiers.purge()

    def drop_namespaces(self, prefix: bytes) -> None:
        """Drop from the pool every chunk whose namespace starts with `prefix`."""
        for chunk in [chunk for chunk in self.index if chunk.namespace.startswith(prefix)]:
            self._drop(chunk)

    def reset(self) -> None:
        """Empty the cache and this machine's tiers. Running sequences keep their slots."""
        self.drop_namespaces(b"")
        self.tiers.clear()
        self._evictions, self.departures = 0, Departures()

    def start_over(self) -> None:
        """Forget every chunk and table, after a failure that may have left the counts wrong."""
        self.tiers.forget_pool()
        self._start_empty(Index(self.index.chunker, self.index.eviction))

    def close(self) -> None:
        """Finish pending writes, and drop the tiers, whose references would keep the pool alive."""
        self.tiers.close()
        self.tiers = TieredStore.empty(self.storage)

    def stats(self) -> dict[str, Any]:
        # Counted from the chunks, not from the references, so that a leak would show.
        in_chunks = np.zeros(self._allocator.touched, np.bool_)
        for chunk in self.index:
            in_chunks[chunk.slots] = True
        held = np.flatnonzero(in_chunks)
        cached = self._num_lent + (self.windows.whole_slots_in(held) if self.windows else len(held))
        states = self.recurrent.stats() if self.recurrent else {"snapshots": 0}
        spec = self.storage.spec
        slot_bytes, state_bytes = spec.bytes_per_token, spec.bytes_per_state
        return {
            "hot_chunks": len(self.index),
            "hot_memory_mb": (cached * slot_bytes + states["snapshots"] * state_bytes) / 1e6,
            "evictions": self._evictions,
            "total_slots": self.num_slots,
            "free_slots": self.num_free,
            "cached_slots": cached,
            "pinned_slots": len(self.pinned_slots),
            **states,
            "bytes_per_token": slot_bytes,
            **self.tiers.stats(),
        }

    def _apply_index_change(self, change: Change) -> None:
        """Update the reference counts after an insertion into the index."""
        for chunk in change.added:
            self._allocator.share(chunk.slots)
            self._retention.track(chunk)
            if chunk.namespace.startswith(SHARED):
                self.turns.exclude(chunk.slots)
            if self.index.eviction is Eviction.IMPORTANCE:
                chunk.key_norm = self.storage.key_norm(chunk.slots)
                self.index.refresh_priority([chunk])
        for slots in change.released:
            self._release(slots)

    def _apply_retention(
        self, kv: ComputedKV, chunks: list[Chunk], retention: Retention
    ) -> str | None:
        """Give a text's chunks their pin and time to live. If the pin is refused, return why."""
        pins = len(self._retention.pinned.union(chunks)) if retention.pin else 0
        refusal = None
        if self._max_chunks and pins > self._max_chunks:
            refusal = f"{pins:,} chunks would be pinned, but max_chunks is {self._max_chunks:,}"
        elif pins and self.recurrent:
            refusal = self.recurrent.pin(kv)
        self._retention.apply(chunks, Retention(retention.pin and not refusal, retention.ttl))
        return refusal

    def _restore_windows(self, kv: ComputedKV) -> None:
        """Let cached tokens that were trimmed share the windowed KV that `kv` has for them."""
        if self.windows:
            cached = self.index.exact_prefix(kv.namespace, kv.tokens[: kv.num_exact], kv.offset)
            old, new = self.windows.restore(cached.slots, kv.slots[: len(cached)])
            self.quant_state[old] = np.maximum(self.quant_state[old], self.quant_state[new])

    @contextmanager
    def _holding_loaded(self, parts: Sequence[HostKV]) -> Iterator[Ints]:
        """Write KV from a tier into free slots, and hold them until the index has them."""
        quant_state = QuantState.QUANTIZED if self.tiers.codec.lossy else QuantState.NONE
        taken = [self._take(kv.shape[3], quant_state) for kv in parts]
        for slots, kv in zip(taken, parts, strict=True):
            self.storage.write(slots, kv)
        yield (slots := np.concatenate(taken))
        self._release(slots)

    def _mark_loaded(self, chunk: Chunk, expires: float) -> None:
        # Sealing keeps expiring or quantized KV out of newer chunks, which can then be stored too.
        chunk.expires = expires
        if expires < math.inf or self.tiers.codec.lossy:
            chunk.seal()

    def _victims(self) -> Generator[Chunk, None, None]:
        """Yield chunks in eviction order. Those under `keep_tokens` go last, up to half a pool."""
        now, spared = time.time(), 0
        with closing(self.index.victims()) as victims:
            for chunk in victims:
                if chunk.kept_until > now and 2 * spared < self.num_slots:
                    spared += len(chunk.slots)
                else:
                    yield chunk
        if spared:
            yield from self.index.victims()

    def _evict(self, chunk: Chunk, demote: bool) -> None:
        if demote and self.recurrent:
            self.recurrent.demote_ending_in(chunk.slots)
        self._drop(chunk)
        self._evictions += 1
        self.departures.add(chunk, MissReason.EVICTED)
        if demote:
            self.tiers.demote(chunk)

    def _drop(self, chunk: Chunk) -> None:
        self.index.remove(chunk)
        self._retention.forget(chunk)
        self._release(chunk.slots)

    # Every slot is handed out and freed here.

    def _take(
        self, count: int, quant_state: QuantState = QuantState.NONE, trimmed: bool = False
    ) -> Ints:
        slots = self._allocator.take(count)
        self._before_overwrite(slots)
        if self.windows:
            self.windows.unmap_released(self._before_overwrite)
            self.windows.take(slots, trimmed)
        self.quant_state[slots] = quant_state
        self.turns.clear(slots)
        return slots

    def _release(self, slots: Ints) -> None:
        """Drop one reference to each slot. A snapshot goes when its last slot is freed."""
        freed = self._allocator.release(slots)
        if self.windows:
            self.windows.release(freed)
        if self.recurrent:
            self.recurrent.drop_ending_in(freed)

    def _before_overwrite(self, slots: Ints) -> None:
        self.storage.invalidate(slots)
        self.tiers.before_overwrite(slots)
