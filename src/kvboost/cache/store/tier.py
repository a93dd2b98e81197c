"""The protocols that a tier implements."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kvboost.cache.store.record import Bytes, RecordHeader

Address = str
HEADER_READ_BYTES = 4096  # enough for the header of a chunk of up to 990 tokens
MAX_REMOTE_RECORDS = 50_000  # a process catalogs only this many of the newest


class PutResult(NamedTuple):
    address: Address | None  # None if there was no room
    displaced: Sequence[Address] = ()  # the records that were evicted to make room


class Tier(Protocol):
    """Storage for the opaque records of one model fingerprint.

    What it returns is checked, and any method may raise. One thread at a time calls `changes`,
    while another calls `put`. Both call `get`.
    """

    def changes(self) -> Iterator[tuple[Address, Bytes | None]]:
        """Yield the change feed: the records that others stored or deleted since the last call.

        Each address comes with bytes that include the record's header, or with None if it is gone.
        """

    def get(self, addresses: Sequence[Address]) -> Sequence[Bytes | None]:
        """Read records in one batch, with None for each one that is gone."""

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        """Store a record atomically, so that readers see all of it or nothing."""

    def touch(self, addresses: Sequence[Address]) -> None:
        """Mark records as used. A tier that evicts by recency evicts the last of them first."""

    def delete(self, addresses: Sequence[Address]) -> None: ...


class PersistentTier(Tier, Protocol):
    """A tier that outlives the process."""

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        """Yield every record, however old, in the same form as `changes`."""

    def fingerprints(self) -> set[bytes]:
        """Return all model fingerprints that have records in the same folder or store."""
