"""All the tiers together, as the cache manager uses them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.index import COPY, Chunk, ComputedKV, Namespace
from kvboost.cache.spec import HostKV
from kvboost.cache.storage import KVStorage, QuantState
from kvboost.cache.store.breaker import log
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.costs import CostEstimator
from kvboost.cache.store.fetch import Fetch, FetchRequest
from kvboost.cache.store.host import HostTier, PoolMemory
from kvboost.cache.store.record import Bytes, RecordHeader, write_record
from kvboost.cache.store.tier_client import LoadedRecord, TierClient
from kvboost.cache.store.writer import PendingWrite, Writer
from kvboost.process import start_thread

PRIVATE = b"private:"  # KV of a namespace that starts with this never leaves the pool
STARTUP_WAIT = 1.0  # seconds for which a new engine waits for each tier's change feed


class TieredStore:
    """Writes a chunk to the `persistent` tiers when it is cached, and to `host` when it is evicted.

    Only the thread that runs the step may call it, except for `flush`.
    """

    def __init__(
        self,
        storage: KVStorage,
        quant_state: NDArray[np.uint8],  # for each slot; the cache manager keeps it up to date
        codec: Codec,
        fingerprint: bytes,
        host: TierClient | None,
        persistent: Sequence[TierClient],  # the disk, then the remote store
    ) -> None:
        self.codec, self.prefill_cost = codec, CostEstimator()  # seconds for each prompt token
        self._storage, self._quant_state, self._fingerprint = storage, quant_state, fingerprint
        self._host, self._persistent = host, persistent
        self._clients = [*([host] if host else []), *persistent]
        self._record_of = partial(_record_of, codec)
        self._writer = Writer(storage, persistent, self._record_of)
        self._sync_catalogs(persistent)

    @classmethod
    def empty(cls, storage: KVStorage) -> Self:
        """Build a store with no tiers."""
        codec = Codec(storage.spec, 16, ())
        return cls(storage, np.empty(0, np.uint8), codec, b"", None, ())

    def __bool__(self) -> bool:
        return bool(self._clients)

    def fetch(self, request: FetchRequest) -> Fetch:
        """Load from the host tier at once, and from the others in a background thread."""
        fetch = Fetch(request, self.prefill_cost)
        if self._host:
            fetch.load_from_host(self._host)
        load = partial(fetch.load_from_persistent, self._persistent, self._copy_to_nearer_tiers)
        if self._persistent:
            start_thread(load, "kvboost-fetch")
        else:
            load()
        return fetch

    @property
    def is_failing(self) -> bool:
        """Whether the last attempt to read one of the tiers failed or stalled."""
        return any(client.is_failing for client in self._persistent)

    def record_use(self, chunks: Sequence[Chunk]) -> None:
        """Write the chunks of a text that the tiers lack, and mark all as recently used there."""
        self._save(chunks)
        for client in self._persistent:
            keys = [chunk.key for chunk in chunks]
            self._writer.add_task(partial(client.touch, keys), droppable=True)

    def set_expiry(self, kv: ComputedKV, expires: float) -> None:
        arguments = kv.namespace, kv.tokens, kv.offset, expires
        if self._host:
            self._host.set_expiry(*arguments)
        for client in self._persistent:
            self._writer.add_task(partial(client.set_expiry, *arguments))

    def demote(self, chunk: Chunk) -> None:
        """Save a chunk that has just been evicted. Call this before its slots are reused."""
        self._save([chunk])
        if self._host and (header := self._header(chunk)) and not self._host.contains(header):
            self._host.put(header, self._record_of(header, self._storage.read(chunk.slots)))

    def snapshot_header(
        self, namespace: Namespace, text: Ints, offset: int, expires: float
    ) -> RecordHeader | None:
        """Return the header for the snapshot after `text`, or None if it must stay in the pool."""
        if not self._clients or namespace.startswith(PRIVATE):
            return None
        return RecordHeader.of_snapshot(namespace, text, offset, expires, self._fingerprint)

    def record_snapshot(self, header: RecordHeader, state: int) -> None:
        """Write a snapshot to the persistent tiers that lack it, and mark it as used there."""
        if lacking := [client for client in self._persistent if not client.contains(header)]:
            record = write_record(header, self._storage.read_state(state))
            self._writer.add(PendingWrite(header, lacking, None, record=record))
        for client in self._persistent:
            self._writer.add_task(partial(client.touch_snapshot, header), droppable=True)

    def demote_snapshot(self, header: RecordHeader, state: int) -> None:
        """Save a snapshot that is being evicted, unless the host tier would take slots from KV."""
        if self._host and not self._is_host_in_pool and not self._host.contains(header):
            self._host.put(header, write_record(header, self._storage.read_state(state)))

    def before_overwrite(self, slots: Ints) -> None:
        """Copy out the KV that pending writes still need from these slots."""
        self._writer.before_overwrite(slots)

    def drop_oldest_host_record(self) -> bool:
        """Drop the oldest record in the host tier, and return whether there was one."""
        if self._host and self._host_tier and (oldest := self._host_tier.oldest()):
            self._host.discard([oldest])
            return True
        return False

    def purge(self) -> None:
        """Delete records that are expired, damaged or superseded."""
        if self._host:
            self._host.purge()
        if any(client.needs_purge for client in self._persistent):
            self._writer.wake()

    def clear(self) -> None:
        """Empty this machine's tiers. The remote tier is left alone, since others share it."""
        self._writer.drop_pending()
        self._writer.flush()
        local = [client for client in self._clients if client.name != "remote"]
        for client in local:
            client.clear()
        for client in self._clients:
            client.counts.clear()

    def forget_pool(self) -> None:
        """Drop everything that refers to slots, before the reference counts are thrown away."""
        self._writer.drop_pending()
        if self._host and self._is_host_in_pool:
            self._host.clear()

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self.flush()
        self._writer.drop_pending()
        for client in self._clients:
            client.tier.close()

    def stats(self) -> dict[str, Any]:
        return {
            "tiers": {client.name: client.stats() for client in self._clients},
            "pending_writes": len(self._writer),
            "dropped_writes": self._writer.dropped,
        }

    @property
    def _host_tier(self) -> HostTier | None:
        return self._host.tier if self._host and isinstance(self._host.tier, HostTier) else None

    @property
    def _is_host_in_pool(self) -> bool:
        return bool(self._host_tier and isinstance(self._host_tier.memory, PoolMemory))

    def _save(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks if self._persistent else ():
            if header := self._header(chunk):
                lacking = [client for client in self._persistent if not client.contains(header)]
                if lacking:
                    self._writer.add(PendingWrite(header, lacking, chunk.slots))

    def _header(self, chunk: Chunk) -> RecordHeader | None:
        """Return the chunk's record header, or None if the chunk must stay in the pool."""
        if chunk.namespace.startswith(PRIVATE) or (chunk.movable == COPY).any():
            return None
        if (self._quant_state[chunk.slots] == QuantState.QUANTIZED).any():
            return None  # KV is never quantized twice
        if (windows := self._storage.windows) and windows.is_trimmed(chunk.slots).any():
            return None
        return RecordHeader.of(chunk, self._fingerprint)

    def _copy_to_nearer_tiers(self, source: TierClient, loaded: LoadedRecord) -> None:
        if nearer := self._persistent[: self._persistent.index(source)]:
            self._writer.add(PendingWrite(loaded.header, nearer, None, record=loaded.record))

    @staticmethod
    def _sync_catalogs(clients: Sequence[TierClient]) -> None:
        """Read each tier's change feed. A long feed goes on being read after this returns."""
        for client in clients:
            if thread := start_thread(client.catch_up, "kvboost-change-feed"):
                thread.join(STARTUP_WAIT)
                if thread.is_alive() and not client.tier.has_index:
                    log.info("the %s cache's change feed is still being read", client.name)


def _record_of(codec: Codec, header: RecordHeader, kv: HostKV) -> Bytes:
    return write_record(header, codec.encode(kv, header.position))
