"""The remote tier on Valkey or Redis. A stream of the records' keys tells others what is new."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from valkey import Valkey

from kvboost.cache.store.record import FIXED, FORMAT, Bytes, RecordHeader, head_size
from kvboost.cache.store.tier import MOST_REMOTE_RECORDS, Address, Put

TIMEOUT = 2.0  # seconds; a URL may set another, as ?socket_timeout=10
PAGE, HASH = 500, "[0-9a-f]" * 32


class ValkeyTier:
    def __init__(self, url: str, space: bytes, lifetime: float) -> None:
        self._client: Any = Valkey.from_url(
            url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT
        )
        self._prefix, self._lifetime = f"kvboost:v{FORMAT}:{space.hex()}:", lifetime
        self._stream, self._read_up_to = f"{self._prefix}news", b"0-0"

    def news(self) -> Iterator[tuple[Address, Bytes | None]]:
        while page := self._client.xrange(self._stream, b"(" + self._read_up_to, count=PAGE):
            yield from self._heads([(own[b"key"].decode(), int(own[b"head"])) for _, own in page])
            self._read_up_to = page[-1][0]

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        for key in set(self._client.scan_iter(self._prefix + HASH, PAGE)):
            start = self._client.getrange(key, 0, FIXED.size - 1)
            yield key.decode()[-32:], self._client.getrange(key, 0, head_size(start) - 1)

    def touch(self, addresses: Sequence[Address]) -> None:
        """The server sees its own reads."""

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return list(self._client.mget([self._prefix + address for address in addresses]))

    def put(self, label: RecordHeader, record: Bytes) -> Put:
        address, seconds = label.key.hex(), min(self._lifetime, label.expires - time.time())
        steps = self._client.pipeline(transaction=False)
        steps.set(self._prefix + address, record, px=max(1, int(1000 * seconds)))
        steps.xadd(
            self._stream, {"key": address, "head": head_size(record)}, maxlen=MOST_REMOTE_RECORDS
        )
        *_, left = steps.pttl(self._stream).execute()
        if left < 1000 * seconds:  # it must outlast every record, whoever wrote it
            self._client.pexpire(self._stream, max(1, int(1000 * self._lifetime)))
        return Put(address)

    def delete(self, addresses: Sequence[Address]) -> None:
        if addresses:
            self._client.delete(*(self._prefix + address for address in addresses))

    def spaces(self) -> set[bytes]:
        keys = self._client.scan_iter(f"kvboost:v{FORMAT}:{HASH}:{HASH}", PAGE)
        return {bytes.fromhex(key.decode().split(":")[2]) for key in keys}

    def _heads(self, sizes: Sequence[tuple[Address, int]]) -> list[tuple[Address, Bytes]]:
        """Of those that have not expired since."""
        heads = self._client.pipeline(transaction=False)
        for address, size in sizes:
            heads.getrange(self._prefix + address, 0, size - 1)
        return [(at, head) for (at, _), head in zip(sizes, heads.execute(), strict=True) if head]
