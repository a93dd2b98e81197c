"""The protocols that a tier implements."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.store.record import Bytes, RecordHeader

Address = str
# Records, each with bytes that include its header, or with None if it is gone.
Feed = Iterator[tuple[Address, Bytes | None]]

HEADER_READ_BYTES = 4096  # enough for the header of a chunk of up to 990 tokens
MAX_REMOTE_RECORDS = 50_000  # a process catalogs only this many of the newest
READ_AHEAD_RECORDS = 4


class PutResult(NamedTuple):
    address: Address | None  # None if there was no room
    displaced: Sequence[Address] = ()  # the records that were evicted to make room


class Query(NamedTuple):
    """A prompt to find records for."""

    namespace: Namespace
    tokens: Ints
    offset: int
    moved_from: int | None = None  # from this token on, text at other positions is wanted too


class Totals(NamedTuple):
    chunks: int = 0
    tokens: int = 0
    snapshots: int = 0


class Tier(Protocol):
    """Storage for the opaque records of one model fingerprint.

    What it returns is checked, and any method may raise. One thread at a time calls `changes`,
    while another calls `put`. Both call `find`, `get` and `touch`.

    A tier reports all its records through `changes`, unless it `has_index`. Then it reports those
    that a prompt needs through `find`, and implements `totals` and `addresses`.
    """

    has_index: bool = False

    def changes(self) -> Feed:
        """Yield the change feed: the records that others stored or deleted since the last call."""

    def find(self, query: Query, is_new: Callable[[Address], bool]) -> Feed:
        """Yield records that may serve a prompt, and that the change feed has not reported."""
        yield from ()

    def totals(self) -> Totals:
        """Return what the tier held when it was last used. It never blocks."""
        return Totals()

    def addresses(self) -> list[Address]:
        return []

    def get(self, addresses: Sequence[Address]) -> Sequence[Bytes | None]:
        """Read records in one batch, with None for each one that is gone."""

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        """Store a record atomically, so that readers see all of it or nothing."""

    def touch(self, addresses: Sequence[Address]) -> Sequence[Address]:
        """Mark records as used, the first as the most recent, and return those that are gone."""

    def delete(self, addresses: Sequence[Address]) -> None: ...

    def close(self) -> None:
        """Close any open files. A later call of another method opens them again."""
        return


class PersistentTier(Tier, Protocol):
    """A tier that outlives the process."""

    def inventory(self) -> Feed:
        """Yield every record, however old."""

    def sample(self) -> Feed:
        """Yield some records, without waiting for a list of all."""
        return self.changes()

    def fingerprints(self) -> set[bytes]:
        """Return all model fingerprints that have records in the same folder or store."""
