"""A tier as the store uses it: catalogued, checked, timed, and never a cause of failure."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.storage import HostKV
from kvboost.cache.store.breaker import Breaker, log
from kvboost.cache.store.catalog import Catalog, Entry
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.costs import Cost
from kvboost.cache.store.record import (
    Bytes,
    Damaged,
    RecordHeader,
    read_label,
    read_record,
    write_record,
)
from kvboost.cache.store.tier import MOST_REMOTE_RECORDS, Address, Tier

STALL_TIMEOUT = 3.0  # seconds for which anyone waits on a tier that makes no progress
RETRY_SECONDS = 30  # after which a tier that was too slow is measured again
LEAST_OVERLAP = 8  # tokens, for a record to count as holding some of a text


@dataclass(frozen=True)
class Loaded:
    label: RecordHeader
    record: Bytes
    kv: HostKV


class TierClient:
    def __init__(
        self,
        name: str,
        tier: Tier,
        space: bytes,
        codec: Codec,
        secrets: Sequence[str] = (),
        lifetime: float | None = None,
    ) -> None:
        self.name, self.tier, self._space, self._codec = name, tier, space, codec
        self.reading = Breaker(f"reading the {name} cache", secrets)
        self.writing = Breaker(f"writing to the {name} cache", secrets)
        self.load_cost, self.news_cost = Cost(RETRY_SECONDS), Cost(RETRY_SECONDS)
        self.counts: Counter[str] = Counter()
        self._catalogue, self._lock = Catalog(), threading.Lock()
        self._lifetime = lifetime  # of a remote tier's records
        self._needless: list[Address] = []  # for `tidy` to delete
        self._expired: list[Address] = []  # and for it to look at first
        self._ahead: dict[Address, Bytes | None] = {}
        self._reader, self._reader_came = threading.Lock(), 0.0
        self._warned = False

    @contextmanager
    def catalogue(self) -> Iterator[Catalog]:
        with self._lock:
            entries = self._catalogue.by_address
            self._expired += self._catalogue.expire()
            while self._lifetime and (oldest := next(iter(entries.values()), None)):
                is_young = oldest.entered + self._lifetime > time.time()
                if is_young and len(entries) <= MOST_REMOTE_RECORDS:
                    break
                self._catalogue.remove(oldest.address)
            yield self._catalogue

    def holds(self, label: RecordHeader) -> bool:
        with self.catalogue() as catalogue:
            return catalogue.holds(label)

    def visit(self, read: Callable[[], object]) -> None:
        """Calls `read` as the tier's only reader, unless the tier is failing or stalled."""
        left = max(0, self._reader_came + STALL_TIMEOUT - time.monotonic())
        if self.reading.allows and self._reader.acquire(timeout=left):
            self._reader_came = time.monotonic()
            try:
                with self.reading.guarding():
                    read()
            finally:
                self._reader.release()

    def catch_up(self) -> None:
        """In a visit: learn what others have stored."""
        start, quiet = time.perf_counter(), True
        for address, head in self.tier.news():
            quiet = False
            try:
                if head is None:
                    self._lose(address, damaged=False)
                elif (label := read_label(head)).space == self._space:
                    self._enter(address, label, own=False)
            except Damaged:
                self._lose(address, damaged=True)
        if quiet:
            self.news_cost.add(time.perf_counter() - start, 1)

    def load(self, entries: Sequence[Entry]) -> dict[Entry, Loaded]:
        """In a visit. What is gone or damaged is left out, and forgotten."""
        start, loaded = time.perf_counter(), {}
        missing = [each.address for each in entries if each.address not in self._ahead]
        records = dict(zip(missing, self.tier.get(missing) if missing else (), strict=True))
        for entry in entries:
            record = records.get(entry.address) or self._ahead.pop(entry.address, None)
            if record is None:
                self._lose(entry.address, damaged=False)
                continue
            try:
                opened = self._opened(entry.label, record)
            except Damaged:
                self._lose(entry.address, damaged=True)
                continue
            entry.chunk.uses += 1
            if opened.label.expires != entry.label.expires:  # another process changed that
                self._enter(entry.address, opened.label, own=False)
            if opened.label.expires > time.time():
                loaded[entry] = opened
        self.tier.touch([entry.address for entry in loaded])
        tokens = sum(len(entry.label.tokens) for entry in loaded)
        self.counts["loaded_tokens"] += tokens
        if tokens:
            self.load_cost.add(time.perf_counter() - start, tokens)
        return loaded

    def read_ahead(self, entries: Sequence[Entry]) -> None:
        """In a visit: hold these records for the next load, in place of any held before."""
        addresses = [entry.address for entry in entries]
        self._ahead = dict(zip(addresses, self.tier.get(addresses), strict=True))

    def keep(self, label: RecordHeader, record: Bytes) -> None:
        if not self.writing.allows or self.holds(label) or label.expires <= time.time():
            return
        with self.writing.guarding():
            address, displaced = self.tier.put(label, record)
            self._forget(displaced)
            self.counts["displaced"] += len(displaced) + (address is None)
            if address:
                self._enter(address, label, own=True)
                self.counts["stored_tokens"] += len(label.tokens)

    def touch(self, keys: Sequence[bytes]) -> None:
        with self.catalogue() as catalogue:
            addresses = catalogue.addresses(keys)
        self.tier.touch(addresses)

    def retime(self, namespace: Namespace, tokens: Ints, offset: int, expires: float) -> None:
        """Give a text's records a new expiry. One that holds other text too lives no longer."""
        with self.catalogue() as catalogue:
            hits = list(catalogue.along(namespace, tokens, offset))
        for hit in hits if self.writing.allows else ():
            old, length = hit.entry.label, hit.end - hit.start
            sooner = expires < old.expires and (length >= LEAST_OVERLAP or hit.end == len(tokens))
            if sooner or (length == len(old.tokens) and expires != old.expires):
                with self.writing.guarding(), suppress(Damaged):
                    label, kv = read_record(self.tier.get([hit.entry.address])[0] or b"")
                    label = replace(label, expires=expires)
                    self.keep(label, write_record(label, bytes(kv)))

    @property
    def untidy(self) -> bool:
        with self.catalogue():
            return bool(self._needless or self._expired) and self.writing.allows

    def tidy(self) -> None:
        """Delete the records that are expired, damaged or outgrown."""
        with self.catalogue():
            needless, expired, self._needless, self._expired = self._needless, self._expired, [], []
        if not needless and not expired:
            return
        with self.writing.guarding():
            for address in expired:  # unless another process has renewed it
                with suppress(Damaged):
                    label = read_label(self.tier.get([address])[0] or b"")
                    if label.expires > time.time():
                        self._enter(address, label, own=False)
            with self.catalogue() as catalogue:
                gone = [each for each in needless + expired if each not in catalogue.by_address]
            self.tier.delete(gone)

    def discard(self, addresses: Sequence[Address]) -> None:
        self._forget(addresses)
        with self.writing.guarding():
            self.tier.delete(addresses)

    def empty(self) -> None:
        with self.catalogue() as catalogue:
            addresses = list(catalogue.by_address)
        self._ahead = {}
        self.discard(addresses)

    def stats(self) -> dict[str, Any]:
        with self.catalogue() as catalogue:
            held = {"chunks": len(catalogue.by_address), "tokens": catalogue.tokens}
        counts = {
            name: self.counts[name]
            for name in ("stored_tokens", "loaded_tokens", "displaced", "lost")
        }
        failures = self.reading.failures + self.writing.failures
        return held | counts | {"failures": failures}

    def _opened(self, expected: RecordHeader, record: Bytes) -> Loaded:
        label, data = read_record(record)
        if not label.is_of_the_same(expected) or len(data) != self._codec.size(len(label.tokens)):
            raise Damaged
        return Loaded(label, record, self._codec.decode(data, len(label.tokens), label.position))

    def _enter(self, address: Address, label: RecordHeader, own: bool) -> None:
        with self.catalogue() as catalogue:
            outgrown = catalogue.add(address, label)
            self._needless += outgrown if own else []  # the writer of the longer one deletes them
            self._ahead.pop(address, None)

    def _forget(self, addresses: Sequence[Address]) -> None:
        with self.catalogue() as catalogue:
            for address in addresses:
                catalogue.remove(address)

    def _lose(self, address: Address, damaged: bool) -> None:
        with self.catalogue() as catalogue:
            if not catalogue.remove(address) and not damaged:
                return
            self._needless += [address] * damaged
        self.counts["lost"] += 1
        if not self._warned:
            self._warned = True
            log.warning(
                "a chunk in the %s cache is %s; such chunks are computed again, without a warning",
                self.name,
                "damaged" if damaged else "gone",
            )
