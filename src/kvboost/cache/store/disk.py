"""The disk tier."""

import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from kvboost.cache.store.breaker import log
from kvboost.cache.store.disk_index import INDEX_NAME, DiskIndex, StoredFile
from kvboost.cache.store.folder import CacheFolder
from kvboost.cache.store.record import Bytes, DamagedRecordError, RecordHeader, read_header
from kvboost.cache.store.tier import Address, Feed, PersistentTier, PutResult, Query, Totals

FREE_DISK_SHARE = 0.25  # the default quota, as a share of the free space plus the cache's own
BATCH_FILES = 1000


class DiskTier(PersistentTier):
    """The records of one model fingerprint in a folder, under a quota that all models share.

    The index is checked against the files only if something else has changed the folder, such as
    version 0.1.0, a copy, or a writer that was killed.
    """

    has_index = True

    def __init__(self, root: Path, fingerprint: bytes, quota: int | None) -> None:
        self._folder, self._fingerprint, self._quota = CacheFolder(root), fingerprint, quota
        self._index: DiskIndex | None = None
        self._index_inode: int | None = None  # None if the index is in memory
        self._totals = Totals()

    def changes(self) -> Feed:
        """Yield the expired and the damaged records. `find` reports all others, when needed."""
        with self._reading() as index:
            names = index.expired(self._fingerprint, time.time(), BATCH_FILES)
        yield from self._with_headers(names)

    def find(self, query: Query, is_new: Callable[[Address], bool]) -> Feed:
        with self._reading() as index:
            names = index.candidates(self._fingerprint, query)
        yield from self._with_headers([*filter(is_new, names)])

    def totals(self) -> Totals:
        return self._totals

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return [self._folder.read(name) for name in addresses]

    def touch(self, addresses: Sequence[Address]) -> list[Address]:
        times = [(self._folder.touch(name), name) for name in reversed(addresses)]
        if times and (index := self._index):
            with suppress(sqlite3.Error):  # the order of eviction is not worth failing a load for
                index.touch((used, name) for used, name in times if used)
        return [name for used, name in times if not used]

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        name = f"{header.name}.kv"
        with self._writing() as index:
            if (displaced := self._make_room(index, len(record), name)) is None:
                return PutResult(None)
            self._folder.write(name, record)
            index.add([StoredFile(name, len(record), time.time_ns(), header)])
        return PutResult(name, displaced)

    def delete(self, addresses: Sequence[Address]) -> None:
        if addresses:
            with self._writing() as index:
                self._folder.delete(addresses)
                index.remove(addresses)

    def addresses(self) -> list[Address]:
        return [name for name in self._folder.names() if name.startswith(self._fingerprint.hex())]

    def inventory(self) -> Feed:
        return self._with_headers(self.addresses())

    def sample(self) -> Feed:
        with self._reading() as index:
            return self._with_headers(index.names(self._fingerprint, BATCH_FILES))

    def fingerprints(self) -> set[bytes]:
        with self._reading() as index:
            return index.fingerprints()

    def trim(self) -> None:
        """Bring the index up to date, and delete files until the folder is within its quota."""
        with suppress(sqlite3.DatabaseError):
            self.fingerprints()  # which fails on a damaged index, and deletes it
        with self._reading() as index:
            used = index.used_bytes()
        if used and used > self._quota_beside(used):
            with self._writing() as index:
                self._make_room(index, 0, "")

    def close(self) -> None:
        """Let go of the index, whose file closes when no call uses it. A later call reopens it."""
        self._index = None

    def _with_headers(self, names: Sequence[Address]) -> Feed:
        """Yield each file's header, or no bytes if the file holds another record."""
        for name in names:
            data = self._folder.read_header_bytes(name)
            yield name, data if data is None or _header_of(name, data) else b""

    def _quota_beside(self, used: int) -> float:
        return self._quota or FREE_DISK_SHARE * (used + shutil.disk_usage(self._folder.path).free)

    def _make_room(self, index: DiskIndex, needed: int, replaced: str) -> list[Address] | None:
        """Delete the least recently used files until `needed` bytes fit, and return their names.

        Returns None, and deletes nothing, if `needed` exceeds the whole quota.
        """
        used, displaced = index.used_bytes(without=replaced), []
        if needed > (quota := self._quota_beside(used)):
            return None
        while used + needed > quota and (oldest := index.least_recently_used(16, replaced)):
            victims = []
            for name, size in oldest:
                if used + needed > quota:
                    victims.append(name)
                    used -= size
            self._folder.delete(victims)
            index.remove(victims)
            displaced += victims
        return displaced

    # Keeping the index true.

    @contextmanager
    def _reading(self) -> Iterator[DiskIndex]:
        with self._opened() as index:
            if self._folder.stamp() != index.stamp():
                if not self._index_inode:
                    self._reconcile(index)
                else:
                    # If the lock is busy, a writer made the change, or else it will find it.
                    with suppress(Timeout), self._folder.locked(timeout=0):
                        self._reconcile(index)
            yield index

    @contextmanager
    def _writing(self) -> Iterator[DiskIndex]:
        with self._folder.locked(), self._opened() as index:
            self._reconcile(index)
            is_current = self._folder.stamp() == index.stamp()
            yield index
            if is_current:  # or files are still being copied in, and the next call looks again
                index.set_stamp(self._folder.new_stamp())

    @contextmanager
    def _opened(self) -> Iterator[DiskIndex]:
        """Yield the index, which is in memory if the folder is missing or read-only.

        A damaged index is deleted, and so is rebuilt by the next call.
        """
        path = self._folder.writable_file(INDEX_NAME)
        try:
            inode = path.stat().st_ino if path else None
            if not (index := self._index) or inode != self._index_inode:
                index = self._index = DiskIndex(str(path or ":memory:"))
                self._index_inode = inode
            yield index
            self._totals = index.totals(self._fingerprint)
        except sqlite3.DatabaseError as error:
            self._index = None
            if path and not isinstance(error, sqlite3.OperationalError):
                try:
                    path.unlink(missing_ok=True)
                except PermissionError:  # Windows deletes no open file, but lets it be emptied
                    path.write_bytes(b"")
            raise

    def _reconcile(self, index: DiskIndex) -> None:
        """Make the index agree with the files, if anything else has changed the folder."""
        if (stamp := self._folder.stamp()) == index.stamp():
            return
        stamp = self._folder.new_stamp() if self._index_inode else stamp
        present, indexed = self._folder.names(), set(index.names())
        index.remove(indexed - present)
        if len(new := sorted(present - indexed)) > BATCH_FILES:
            log.warning("indexing %d files of the disk cache, which is done only once", len(new))
        for start in range(0, len(new), BATCH_FILES):
            index.add(
                StoredFile(
                    name,
                    stat.st_size,
                    stat.st_mtime_ns,
                    _header_of(name, self._folder.read_header_bytes(name) or b""),
                )
                for name, stat in self._folder.stats(new[start : start + BATCH_FILES]).items()
            )
        index.set_stamp(stamp)


def _header_of(name: str, data: Bytes) -> RecordHeader | None:
    """Return a file's header, or None if that is damaged or belongs to another name."""
    with suppress(DamagedRecordError):
        if f"{(header := read_header(data)).name}.kv" == name:
            return header
    return None
