"""The remote tier on Valkey or Redis."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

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
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, **_tls_options(url)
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
            yield from self._read_headers([(address, HEADER_READ_BYTES) for address in addresses])

    def inventory(self) -> Feed:
        for key in set(self._client.scan_iter(self._prefix + HASH_GLOB, PAGE_SIZE)):
            start = self._client.getrange(key, 0, FIXED_FIELDS.size - 1)
            header_bytes = self._client.getrange(key, 0, header_size(start) - 1)
            # GETRANGE returns no bytes both for an empty value and for a key that has just expired.
            is_gone = not header_bytes and not self._client.exists(key)
            yield key.decode()[-32:], None if is_gone else header_bytes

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
        # The client's own exception would quote the record, and so put a prompt's tokens in a log.
        replies = pipeline.pttl(self._stream).execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, ResponseError):
                raise reply
        if replies[-1] < 1000 * seconds:  # the feed must outlast every writer's records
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

    def _read_headers(self, sizes: Sequence[tuple[Address, int]]) -> Feed:
        """Read headers of the expected sizes in one round trip, skipping records that are gone.

        A header may be longer, since a longer chunk with the same end is stored under the same key.
        """
        headers = self._client.pipeline(transaction=False)
        for address, size in sizes:
            headers.getrange(self._prefix + address, 0, size - 1)
        for (address, _), header_bytes in zip(sizes, headers.execute(), strict=True):
            if header_bytes and (size := header_size(header_bytes)) > len(header_bytes):
                header_bytes = self._client.getrange(self._prefix + address, 0, size - 1)
            if header_bytes:
                yield address, header_bytes


def _tls_options(url: str) -> dict[str, bool]:
    """Have a certificate checked against the host name, which the client skips by default.

    Options in the URL take precedence. With `?ssl_cert_reqs=none`, there is nothing to check.
    """
    parts = urlsplit(url)
    if parts.scheme not in ("valkeys", "rediss"):
        return {}
    return {"ssl_check_hostname": dict(parse_qsl(parts.query)).get("ssl_cert_reqs") != "none"}
