"""The disk tier: one space's share of a folder, within a quota that counts every space."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvboost.cache.store.folder import Folder
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier import Address, Put

SHARE_OF_FREE = 0.25  # of the disk, when there is no quota


class Disk:
    def __init__(self, top: Path, space: bytes, quota: int | None) -> None:
        self._folder, self._prefix, self._quota = Folder(top), space.hex(), quota
        self._told: set[str] = set()
        self._sizes: dict[str, int] = {}  # of every space's files

    def news(self) -> Iterator[tuple[Address, Bytes | None]]:
        told = set(self._told)  # before the listing, so that a file being put is not taken for gone
        present = {name for name in self._folder.names() if name.startswith(self._prefix)}
        for name in (told - present) & self._told:
            yield name, None
            self._told.discard(name)
        for name in present - told:
            if (head := self._folder.head(name)) is not None:
                yield name, head
                self._told.add(name)

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        return [self._folder.read(name) for name in addresses]

    def touch(self, addresses: Sequence[Address]) -> None:
        for name in reversed(addresses):
            self._folder.touch(name)

    def put(self, label: RecordHeader, record: Bytes) -> Put:
        name = f"{label.name}.kv"
        with self._folder.locked():
            if (displaced := self._make_room(len(record))) is None:
                return Put(None)
            self._folder.write(name, record)
        self._sizes[name] = len(record)
        self._told.add(name)
        return Put(name, displaced)

    def delete(self, addresses: Sequence[Address]) -> None:
        self._told.difference_update(addresses)
        self._folder.delete(addresses)

    def inventory(self) -> Iterator[tuple[Address, Bytes | None]]:
        self._told.clear()
        return self.news()

    def spaces(self) -> set[bytes]:
        return {bytes.fromhex(name[:32]) for name in self._folder.names()}

    def trim(self) -> None:
        """Bring a folder that is over the quota back under it."""
        if self._folder.path.is_dir():
            with self._folder.locked():
                self._make_room(0)

    def _make_room(self, needed: int) -> list[Address] | None:
        """Deletes the least recently used files and names them; None if that cannot be enough."""
        names, known = self._folder.names(), self._sizes
        fresh = {n: stat.st_size for n, stat in self._folder.stats(names - known.keys()).items()}
        self._sizes = {name: known[name] for name in names & known.keys()} | fresh
        used = sum(self._sizes.values())
        quota = self._quota or SHARE_OF_FREE * (used + shutil.disk_usage(self._folder.path).free)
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
