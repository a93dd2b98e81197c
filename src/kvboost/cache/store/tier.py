"""What a place must do to hold records."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from kvboost.cache.store.record import Bytes, RecordHeader

Address = str
FIRST_BYTES = 4096  # of a record; they hold the label of a chunk of up to 990 tokens
MOST_REMOTE_RECORDS = 50_000  # that a process knows of; the newest


class Put(NamedTuple):
    address: Address | None  # None if there was no room
    displaced: Sequence[Address] = ()


class Tier(Protocol):
    """A tier serves one space, and is not trusted. Any call may raise.

    One thread at a time asks for news, and another puts. Both get.
    """

    def news(self) -> Iterator[tuple[Address, Bytes | None]]:
        """Records that others put since the last call, with their first bytes; None if gone."""

    def get(self, addresses: Sequence[Address]) -> Sequence[Bytes | None]:
        """In one batch, with None for a record that is gone."""

    def put(self, label: RecordHeader, record: Bytes) -> Put:
        """Readers see all of it or nothing."""

    def touch(self, addresses: Sequence[Address]) -> None:
        """They were used, in this order. Of a tier that evicts by use, the last goes first."""

    def delete(self, addresses: Sequence[Address]) -> None: ...


class PersistentTier(Tier, Protocol):
    """A tier that outlives the process."""

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        """As the first call of `news`, but of every record, however old."""

    def spaces(self) -> set[bytes]:
        """All that have records in the same folder or store."""
