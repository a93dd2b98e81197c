"""The remote tier on Valkey or Redis."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from valkey import ResponseError, Valkey

from kvboost.cache.index import PrefixHasher, root_key
from kvboost.cache.store.record import FIXED_FIELDS, FORMAT, Bytes, RecordHeader, header_size
from kvboost.cache.store.tier import (
    HEADER_READ_BYTES,
    MAX_REMOTE_RECORDS,
    Address,
    Feed,
    PersistentTier,
    PutResult,
    Query,
)
from kvboost.errors import StorageError

TIMEOUT = 2.0  # seconds; a URL may set another, as ?socket_timeout=10
PAGE_SIZE, HASH_GLOB = 500, "[0-9a-f]" * 32
MIN_VERSION = 6, 2  # of Redis, for exclusive ranges of a stream
PROBE_STRIDE = 16  # tokens between the chunk ends that `find` tries


class ValkeyTier(PersistentTier):
    """The records of one model fingerprint, with a stream of their keys as the change feed."""

    def __init__(self, url: str, fingerprint: bytes, lifetime: float) -> None:
        self._client: Any = Valkey.from_url(
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT
        )
        self._prefix, self._lifetime = f"kvboost:v{FORMAT}:{fingerprint.hex()}:", lifetime
        # The change feed's key suffix "news" and its fields "key" and "head" (the header's size)
        # are part of the stored format, so they must not change.
        self._stream, self._last_id = f"{self._prefix}news", b"0-0"
        self._is_checked = self._has_read_feed = False

    def changes(self) -> Feed:
        self._check_version()
        while page := self._client.xrange(self._stream, b"(" + self._last_id, count=PAGE_SIZE):
            yield from self._read_headers(
                [(fields[b"key"].decode(), int(fields[b"head"])) for _, fields in page]
            )
            self._last_id = page[-1][0]
        self._has_read_feed = True

    def find(self, query: Query, is_new: Callable[[Address], bool]) -> Feed:
        """Look an exact prefix up by its keys, while a long change feed is still being read."""
        if not self._has_read_feed:
            keys = PrefixHasher(root_key(query.namespace, query.offset), query.tokens)
            ends = range(PROBE_STRIDE, len(query.tokens) + 1, PROBE_STRIDE)
            addresses = filter(is_new, (keys.key_at(end).hex() for end in ends))
            found = self._read_headers([(address, HEADER_READ_BYTES) for address in addresses])
            yield from (each for each in found if header_size(each[1]) <= len(each[1]))

    def inventory(self) -> Feed:
        for key in set(self._client.scan_iter(self._prefix + HASH_GLOB, PAGE_SIZE)):
            start = self._client.getrange(key, 0, FIXED_FIELDS.size - 1)
            yield key.decode()[-32:], self._client.getrange(key, 0, header_size(start) - 1)

    def touch(self, addresses: Sequence[Address]) -> list[Address]:
        """Keep records and the feed from eviction. Without the feed, nobody finds the records."""
        pipeline = self._client.pipeline(transaction=False)
        for key in self._stream, *(self._prefix + address for address in addresses):
            pipeline.touch(key)
        has_feed, *found = pipeline.execute()
        return [x for x, exists in zip(addresses, found, strict=True) if not (exists and has_feed)]

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        # One MGET of several records is slower, since both ends buffer the whole reply.
        return [self._client.get(self._prefix + address) for address in addresses]

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        address, seconds = header.key.hex(), min(self._lifetime, header.expires - time.time())
        pipeline = self._client.pipeline(transaction=False)
        pipeline.set(self._prefix + address, record, px=max(1, int(1000 * seconds)))
        pipeline.xadd(
            self._stream, {"key": address, "head": header_size(record)}, maxlen=MAX_REMOTE_RECORDS
        )
        *_, stream_ttl_ms = pipeline.pttl(self._stream).execute()
        if stream_ttl_ms < 1000 * seconds:  # the feed must outlast every writer's records
            self._client.pexpire(self._stream, max(1, int(1000 * self._lifetime)))
        return PutResult(address)

    def delete(self, addresses: Sequence[Address]) -> None:
        if addresses:
            self._client.delete(*(self._prefix + address for address in addresses))

    def fingerprints(self) -> set[bytes]:
        keys = self._client.scan_iter(f"kvboost:v{FORMAT}:{HASH_GLOB}:{HASH_GLOB}", PAGE_SIZE)
        return {bytes.fromhex(key.decode().split(":")[2]) for key in keys}

    def _check_version(self) -> None:
        if not self._is_checked:
            with suppress(ResponseError):  # the user may not be allowed to ask
                version = str(self._client.info("server").get("redis_version", "7.0"))
                if tuple(map(int, version.split(".")[:2])) < MIN_VERSION:
                    raise StorageError(f"the server is Redis {version}, but 6.2 or later is needed")
        self._is_checked = True

    def _read_headers(self, sizes: Sequence[tuple[Address, int]]) -> list[tuple[Address, Bytes]]:
        """Read headers of the given sizes in one round trip, skipping records that have expired."""
        headers = self._client.pipeline(transaction=False)
        for address, size in sizes:
            headers.getrange(self._prefix + address, 0, size - 1)
        return [
            (address, header_bytes)
            for (address, _), header_bytes in zip(sizes, headers.execute(), strict=True)
            if header_bytes
        ]
