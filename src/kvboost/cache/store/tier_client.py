"""The client through which the tiered store uses each tier."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.spec import HostKV
from kvboost.cache.store.breaker import CircuitBreaker, log
from kvboost.cache.store.catalog import Catalog, Entry
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.costs import CostEstimator
from kvboost.cache.store.inherited import Inherited
from kvboost.cache.store.record import (
    Bytes,
    DamagedRecordError,
    RecordHeader,
    hash_namespace,
    read_header,
    read_record,
    write_record,
)
from kvboost.cache.store.tier import MAX_REMOTE_RECORDS, Address, Feed, Query, Tier, Totals

STALL_TIMEOUT = 3.0  # seconds to wait for a tier that makes no progress
MAX_FOUND_RECORDS = 20_000  # that the catalog keeps, of a tier with an index
FEED_SLICE_SECONDS = 0.02
RETRY_SECONDS = 30  # a tier that was too slow is measured again after this long
MIN_OVERLAP_TOKENS = 8  # a record must share this many tokens with a text to expire with it


@dataclass(frozen=True)
class LoadedRecord:
    """A record that was read and checked, with its decoded KV, or the bytes of its snapshot."""

    header: RecordHeader
    record: Bytes
    kv: HostKV


class TierClient:
    """A tier with its catalog, circuit breakers and measured speed.

    It checks everything that the tier returns, and turns the tier's errors into cache misses.
    A full or read-only store still answers most calls, so only a successful `put` closes the
    write breaker.
    """

    def __init__(
        self,
        name: str,
        tier: Tier,
        fingerprint: bytes,
        codec: Codec,
        secrets: Sequence[str] = (),
        lifetime: float | None = None,
        inherited: Inherited | None = None,
    ) -> None:
        self.name, self.tier, self._spec = name, tier, codec.spec
        self._codecs = {fingerprint: codec}  # for the model fingerprints whose records it serves
        if inherited:
            self._codecs[inherited.fingerprint] = inherited.codec
        self.read_breaker = CircuitBreaker(f"reading the {name} cache", secrets)
        self.write_breaker = CircuitBreaker(f"writing to the {name} cache", secrets)
        self.load_cost, self.feed_cost = CostEstimator(RETRY_SECONDS), CostEstimator(RETRY_SECONDS)
        self.counts: Counter[str] = Counter()
        self._catalog, self._lock = Catalog(), threading.Lock()
        self._lifetime = lifetime  # of a remote tier's records
        self._to_delete: list[Address] = []  # superseded or damaged records, for `purge`
        self._expired: list[Address] = []  # `purge` checks these again before deleting them
        self._read_ahead: dict[Address, Bytes | None] = {}
        self._read_lock, self._read_started = threading.Lock(), 0.0
        self._warned = False
        self._feed: Feed | None = None  # the rest of a change feed that was cut short
        self.is_catching_up = False  # a thread of its own is reading the feed

    @contextmanager
    def catalog(self) -> Iterator[Catalog]:
        """Lock the catalog and yield it, after dropping expired entries and any over the limit."""
        with self._lock:
            entries = self._catalog.by_address
            self._expired += self._catalog.pop_expired()
            while self._lifetime and (oldest := next(iter(entries.values()), None)):
                is_young = oldest.added_at + self._lifetime > time.time()
                if is_young and len(entries) <= MAX_REMOTE_RECORDS:
                    break
                self._catalog.remove(oldest.address)
            while self.tier.has_index and len(entries) > MAX_FOUND_RECORDS:
                self._catalog.remove(next(iter(entries)))
            yield self._catalog

    def contains(self, header: RecordHeader) -> bool:
        with self.catalog() as catalog:
            return catalog.contains(header)

    @property
    def is_failing(self) -> bool:
        is_slow = time.monotonic() - self._read_started > STALL_TIMEOUT - 0.5
        return self.read_breaker.is_failing or (self._read_lock.locked() and is_slow)

    def may_hold(self, namespace: Namespace) -> bool:
        with self.catalog() as catalog:
            is_known = hash_namespace(namespace) in catalog.namespaces
        return is_known or self.tier.has_index or self.is_catching_up

    # Reading. `sync_catalog`, `find`, `load` and `read_ahead` must be called through
    # `run_exclusive`.

    def run_exclusive(self, read: Callable[[], object]) -> None:
        """Call `read` as the tier's only reader, or skip it if the tier is failing or stalled."""
        timeout = max(0, self._read_started + STALL_TIMEOUT - time.monotonic())
        if self.read_breaker.allows_calls and self._read_lock.acquire(timeout=timeout):
            self._read_started = time.monotonic()
            try:
                with self.read_breaker.guard():
                    read()
            finally:
                self._read_lock.release()

    def sync_catalog(self, seconds: float) -> None:
        """Apply the change feed to the catalog for up to `seconds`. The next call resumes it."""
        start = time.perf_counter()
        if self._feed:
            self._read_feed(self._feed, start + seconds)
            if self._feed or self.is_catching_up:
                return
        # A resumed feed lacks what was written after it began, so a fresh one always follows it.
        start_of_feed = time.perf_counter()
        if not self._read_feed(self.tier.changes(), start + seconds):
            self.feed_cost.add(time.perf_counter() - start_of_feed, 1)

    def _read_feed(self, feed: Feed, deadline: float) -> int:
        """Apply changes until the deadline, keep the rest of the feed, and return how many."""
        self._feed, count = None, 0
        for address, header_bytes in feed:
            self._learn(address, header_bytes)
            count += 1
            if time.perf_counter() > deadline:
                self._feed = feed
                break
        return count

    def catch_up(self) -> None:
        """Read the whole change feed, in slices between which requests can use the tier."""
        self.is_catching_up = True
        try:
            self.run_exclusive(partial(self.sync_catalog, FEED_SLICE_SECONDS))
            while self._feed:
                time.sleep(FEED_SLICE_SECONDS / 10)
                self.run_exclusive(partial(self.sync_catalog, FEED_SLICE_SECONDS))
        finally:
            self.is_catching_up = False

    def find(self, query: Query) -> None:
        """Add to the catalog the records for a prompt that the change feed has not reported."""
        known = self._catalog.by_address
        for address, header_bytes in self.tier.find(query, lambda x: x not in known):
            self._learn(address, header_bytes)

    def _learn(self, address: Address, header_bytes: Bytes | None) -> None:
        try:
            if header_bytes is None:
                self._mark_lost(address, damaged=False)
            elif (header := read_header(header_bytes)).fingerprint in self._codecs:
                self._add_entry(address, header, written_here=False)
        except DamagedRecordError:
            self._mark_lost(address, damaged=True)

    def load(self, entries: Sequence[Entry]) -> dict[Entry, LoadedRecord]:
        """Read and decode records. Missing or damaged ones are skipped and leave the catalog."""
        start, loaded = time.perf_counter(), {}
        missing = [entry.address for entry in entries if entry.address not in self._read_ahead]
        records = dict(zip(missing, self.tier.get(missing) if missing else (), strict=True))
        for entry in entries:
            record = records.get(entry.address) or self._read_ahead.pop(entry.address, None)
            if record is None:
                self._mark_lost(entry.address, damaged=False)
                continue
            try:
                decoded = self._decode(entry.header, record)
            except DamagedRecordError:
                self._mark_lost(entry.address, damaged=True)
                continue
            if not decoded:  # another engine replaced it with a chunk that starts elsewhere
                self._remove_entries([entry.address])
                self._learn(entry.address, record)
                continue
            entry.chunk.uses += 1
            if decoded.header.expires != entry.header.expires:  # changed by another process
                self._add_entry(entry.address, decoded.header, written_here=False)
            if decoded.header.expires > time.time():
                loaded[entry] = decoded
        if loaded:
            self.tier.touch([entry.address for entry in loaded])
        for entry in loaded:
            self._count("loaded", entry.header)
        if loaded:
            self.load_cost.add(time.perf_counter() - start, self.size_in_tokens(loaded))
        return loaded

    def size_in_tokens(self, entries: Iterable[Entry]) -> int:
        """Return how many tokens' KV is as large as these records, which is what loads cost by."""
        state = -(-self._spec.bytes_per_state // self._spec.bytes_per_token)
        return sum(state if x.header.is_snapshot else len(x.header.tokens) for x in entries)

    def read_ahead(self, entries: Sequence[Entry]) -> None:
        """Read records and hold them for the next `load`, replacing any that were held before."""
        addresses = [entry.address for entry in entries]
        self._read_ahead = dict(zip(addresses, self.tier.get(addresses), strict=True))

    # Writing, which the writer's thread does for the persistent tiers.

    def put(self, header: RecordHeader, record: Bytes) -> None:
        """Store a record, unless it is expired, foreign or already stored, or writes fail."""
        if (
            not self.write_breaker.allows_calls
            or header.fingerprint not in self._codecs
            or self.contains(header)
            or header.expires <= time.time()
        ):
            return
        with self.write_breaker.guard():
            address, displaced = self.tier.put(header, record)
            self._remove_entries(displaced)
            self.counts["displaced"] += len(displaced) + (address is None)
            if address:
                self._add_entry(address, header, written_here=True)
                self._count("stored", header)

    def touch(self, keys: Sequence[bytes]) -> None:
        with self.catalog() as catalog:
            addresses = catalog.addresses(keys)
        self._touch(addresses)

    def touch_snapshot(self, header: RecordHeader) -> None:
        with self.catalog() as catalog:
            addresses = catalog.snapshot_addresses([header.parent])
        self._touch(addresses)

    def _touch(self, addresses: Sequence[Address]) -> None:
        """Mark records as used. Those that the tier has lost are written at their next use."""
        if addresses and self.write_breaker.allows_calls:
            with self.write_breaker.record_errors():
                self._remove_entries(self.tier.touch(addresses))

    def set_expiry(self, namespace: Namespace, tokens: Ints, offset: int, expires: float) -> None:
        """Rewrite a text's records with a new expiry.

        The life of a record that also holds other text may be shortened, but is never extended.
        """
        if self.tier.has_index:
            self.run_exclusive(partial(self.find, Query(namespace, tokens, offset)))
        with self.catalog() as catalog:
            hits = list(catalog.hits_along(namespace, tokens, offset))
            hits += catalog.snapshots_along(namespace, tokens, offset)
        for hit in hits if self.write_breaker.allows_calls else ():
            old, length = hit.entry.header, hit.end - hit.start
            shortens = expires < old.expires and (
                length >= MIN_OVERLAP_TOKENS or hit.end == len(tokens)
            )
            if shortens or (length == len(old.tokens) and expires != old.expires):
                with self.write_breaker.record_errors(), suppress(DamagedRecordError):
                    header, kv = read_record(self.tier.get([hit.entry.address])[0] or b"")
                    header = replace(header, expires=expires)
                    self.put(header, write_record(header, bytes(kv)))

    @property
    def needs_purge(self) -> bool:
        with self.catalog():
            return bool(self._to_delete or self._expired) and self.write_breaker.allows_calls

    def purge(self) -> None:
        """Delete the records that are expired, damaged or superseded."""
        with self.catalog():
            to_delete, self._to_delete = self._to_delete, []
            expired, self._expired = self._expired, []
        if not to_delete and not expired:
            return
        with self.write_breaker.record_errors():
            for address in expired:  # another process may have renewed it
                with suppress(DamagedRecordError):
                    header = read_header(self.tier.get([address])[0] or b"")
                    if header.expires > time.time():
                        self._add_entry(address, header, written_here=False)
            with self.catalog() as catalog:
                gone = [
                    address for address in to_delete + expired if address not in catalog.by_address
                ]
            self.tier.delete(gone)

    def discard(self, addresses: Sequence[Address]) -> None:
        self._remove_entries(addresses)
        with self.write_breaker.record_errors():
            self.tier.delete(addresses)

    def clear(self) -> None:
        """Delete every record in the catalog from the tier."""
        with self.catalog() as catalog:
            addresses = list(catalog.by_address)
        self._read_ahead = {}
        with self.write_breaker.record_errors():
            addresses += self.tier.addresses()
        self.discard(addresses)

    def stats(self) -> dict[str, Any]:
        with self.catalog() as catalog:
            snapshots, records = catalog.num_snapshots, len(catalog.by_address)
            known = Totals(records - snapshots, catalog.tokens, snapshots)
        totals = (self.tier.totals() if self.tier.has_index else known)._asdict()
        names = ["stored_tokens", "loaded_tokens", "displaced", "lost"]
        if self._spec.states:
            names += ["stored_snapshots", "loaded_snapshots"]
        else:
            del totals["snapshots"]
        counts = {name: self.counts[name] for name in names}
        failures = self.read_breaker.failures + self.write_breaker.failures
        return totals | counts | {"failures": failures}

    def _count(self, action: str, header: RecordHeader) -> None:
        unit = "snapshots" if header.is_snapshot else "tokens"
        self.counts[f"{action}_{unit}"] += len(header.tokens)

    def _decode(self, expected: RecordHeader, record: Bytes) -> LoadedRecord | None:
        """Decode a record, or return None if another chunk with the same end has replaced it."""
        header, data = read_record(record)
        if header.name == expected.name and header.position != expected.position:
            return None
        codec, tokens = self._codecs[expected.fingerprint], len(header.tokens)
        size = self._spec.bytes_per_state if header.is_snapshot else codec.size(tokens)
        if not header.is_same_chunk(expected) or len(data) != size:
            raise DamagedRecordError
        if header.is_snapshot:
            return LoadedRecord(header, record, np.frombuffer(data, np.uint8))
        return LoadedRecord(header, record, codec.decode(data, tokens, header.position))

    def _add_entry(self, address: Address, header: RecordHeader, written_here: bool) -> None:
        with self.catalog() as catalog:
            superseded = catalog.add(address, header)
            # Superseded records are deleted by the process that wrote their replacement.
            self._to_delete += superseded if written_here else []
            self._read_ahead.pop(address, None)

    def _remove_entries(self, addresses: Sequence[Address]) -> None:
        with self.catalog() as catalog:
            for address in addresses:
                catalog.remove(address)

    def _mark_lost(self, address: Address, damaged: bool) -> None:
        """Drop a missing or damaged record from the catalog, and count it.

        Damage gets one warning. A missing record gets none, since others evict from a tier too.
        """
        with self.catalog() as catalog:
            if not catalog.remove(address) and not damaged:
                return
            self._to_delete += [address] * damaged
        self.counts["lost"] += 1
        if damaged and not self._warned:
            self._warned = True
            log.warning(
                "a chunk in the %s cache is damaged; such chunks are recomputed without more "
                "warnings",
                self.name,
            )
