"""The disk tier."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvboost.cache.store.folder import CacheFolder
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier import Address, PutResult

FREE_DISK_SHARE = 0.25  # the default quota, as a share of the free space plus the cache's own


class DiskTier:
    """The records of one model fingerprint in a folder, under a quota that all models share."""

    def __init__(self, root: Path, fingerprint: bytes, quota: int | None) -> None:
        self._folder, self._prefix, self._quota = CacheFolder(root), fingerprint.hex(), quota
        self._reported: set[str] = set()
        self._sizes: dict[str, int] = {}  # of the files of all models

    def changes(self) -> Iterator[tuple[Address, Bytes | None]]:
        # Copy before listing, so that a file written meanwhile is not reported as deleted.
        reported = set(self._reported)
        present = {name for name in self._folder.names() if name.startswith(self._prefix)}
        for name in (reported - present) & self._reported:
            yield name, None
            self._reported.discard(name)
        for name in present - reported:
            if (header_bytes := self._folder.read_header_bytes(name)) is not None:
                yield name, header_bytes
                self._reported.add(name)

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return [self._folder.read(name) for name in addresses]

    def touch(self, addresses: Sequence[Address]) -> None:
        for name in reversed(addresses):
            self._folder.touch(name)

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        name = f"{header.name}.kv"
        with self._folder.locked():
            if (displaced := self._make_room(len(record))) is None:
                return PutResult(None)
            self._folder.write(name, record)
        self._sizes[name] = len(record)
        self._reported.add(name)
        return PutResult(name, displaced)

    def delete(self, addresses: Sequence[Address]) -> None:
        self._reported.difference_update(addresses)
        self._folder.delete(addresses)

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        self._reported.clear()
        return self.changes()

    def fingerprints(self) -> set[bytes]:
        return {bytes.fromhex(name[:32]) for name in self._folder.names()}

    def trim(self) -> None:
        """Delete files until the folder is within its quota."""
        if self._folder.path.is_dir():
            with self._folder.locked():
                self._make_room(0)

    def _make_room(self, needed: int) -> list[Address] | None:
        """Delete the least recently used files until `needed` bytes fit, and return their names.

        Returns None, and deletes nothing, if `needed` exceeds the whole quota.
        """
        names, known = self._folder.names(), self._sizes
        new_sizes = {
            n: stat.st_size for n, stat in self._folder.stats(names - known.keys()).items()
        }
        self._sizes = {name: known[name] for name in names & known.keys()} | new_sizes
        used = sum(self._sizes.values())
        quota = self._quota or FREE_DISK_SHARE * (used + shutil.disk_usage(self._folder.path).free)
        if needed > quota or used + needed <= quota:
            return [] if needed <= quota else None
        stats, displaced = self._folder.stats(names), []
        used = sum(stat.st_size for stat in stats.values())
        for name in sorted(stats, key=lambda name: stats[name].st_mtime_ns):
            if used + needed <= quota:
                break
            self.delete([name])
            displaced.append(name)
            used -= stats[name].st_size
        return displaced
