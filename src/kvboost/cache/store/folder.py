"""File access for the disk tier."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from kvboost.cache.store.record import FORMAT, Bytes, header_size
from kvboost.cache.store.tier import HEADER_READ_BYTES
from kvboost.errors import StorageError

RECORD_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.kv")
TEMP_NAME, LOCK_NAME, LOCK_TIMEOUT = "unfinished.tmp", "lock", 5
STAMP_AGE_NS = 10**10
IN_USE_RETRIES, IN_USE_SECONDS = 50, 0.02


class CacheFolder:
    """The subfolder of `disk_cache_dir` that holds the records of all models.

    Only regular files in it that are named like records are read or deleted.
    """

    def __init__(self, root: Path) -> None:
        self.path = root / f"kvboost-v{FORMAT}"
        # All other files are in a subfolder, so that only records change the folder's stamp.
        self._own = self.path / "index"
        for other in root.glob("kvboost-v*"):
            found = re.fullmatch(r"kvboost-v(\d{1,9})", other.name)
            if found and int(found[1]) > FORMAT:
                raise StorageError(
                    f"{root} has format {found[1]}, and this KVBoost knows format {FORMAT}, so it "
                    "is left untouched; upgrade KVBoost or choose another folder"
                )

    def names(self) -> set[str]:
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            records = (entry for entry in entries if RECORD_NAME.fullmatch(entry.name))
            return {entry.name for entry in records if entry.is_file(follow_symlinks=False)}
        return set()

    def stats(self, names: Iterable[str]) -> dict[str, os.stat_result]:
        found = {}
        for name in names:
            with suppress(FileNotFoundError):
                found[name] = (self.path / name).stat()
        return found

    def read_header_bytes(self, name: str) -> Bytes | None:
        """Return the start of a file, including at least its record header."""

        def read_start(path: Path) -> bytes:
            with path.open("rb") as file:
                start = file.read(HEADER_READ_BYTES)
                return start + file.read(max(0, header_size(start) - len(start)))

        return _read_or_miss(read_start, self.path / name)

    def read(self, name: str) -> Bytes | None:
        """Return a file's contents.

        The file is not memory-mapped, since truncating a mapped file kills the process that reads
        it.
        """
        return _read_or_miss(lambda path: np.fromfile(path, np.uint8).data, self.path / name)

    def touch(self, name: str) -> int | None:
        """Mark a file as used, and return that time, or None if the file is gone."""
        now = time.time_ns()  # finer than the time that the file system would set
        try:
            os.utime(self.path / name, ns=(now, now))
        except OSError:  # a read-only folder can still be loaded from
            return now if (self.path / name).exists() else None
        return now

    def stamp(self) -> int:
        """Return a number that changes whenever a file is added or deleted."""
        with suppress(FileNotFoundError):
            return self.path.stat().st_mtime_ns
        return 0

    def new_stamp(self) -> int:
        """Set the folder's time back, so that a change within the same clock tick shows too."""
        with suppress(OSError):  # only the owner may
            os.utime(self.path, ns=(time.time_ns() - STAMP_AGE_NS,) * 2)
        return self.stamp()

    def writable_file(self, name: str) -> Path | None:
        """Return a private file beside the records, or None if there can be none."""
        if not os.access(path := self._own / name, os.W_OK):
            with suppress(OSError):
                self._own.mkdir(0o700, exist_ok=True)
                path.touch(0o600, exist_ok=False)
        return path if os.access(path, os.W_OK) else None

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            _when_not_in_use(partial((self.path / name).unlink, missing_ok=True))

    @contextmanager
    def locked(self, timeout: float = LOCK_TIMEOUT) -> Iterator[None]:
        """Create the folder and hold its write lock, so that the quota holds across processes."""
        for folder in self.path.parent, self.path, self._own:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self._own / LOCK_NAME, timeout, mode=0o600):
            (self._own / TEMP_NAME).unlink(missing_ok=True)  # left by a writer that was killed
            yield

    def discard_unfinished(self) -> None:
        """Delete the temporary files of writers that were killed, version 0.1.0's among them."""
        for folder in self._own, self.path:
            if (folder / TEMP_NAME).exists():
                with FileLock(folder / LOCK_NAME, LOCK_TIMEOUT, mode=0o600):
                    (folder / TEMP_NAME).unlink(missing_ok=True)

    def write(self, name: str, record: Bytes) -> None:
        """Write a record atomically. The caller must be inside `locked`."""
        unfinished = self._own / TEMP_NAME
        try:
            descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(record)
            _when_not_in_use(partial(unfinished.replace, self.path / name))
        finally:
            unfinished.unlink(missing_ok=True)


def _when_not_in_use(change: Callable[[], object]) -> None:
    """Delete or replace a file. Windows refuses while a reader has it open, so wait for that."""
    for _ in range(IN_USE_RETRIES if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            change()
            return
        time.sleep(IN_USE_SECONDS)
    change()


def _read_or_miss(read: Callable[[Path], Bytes], path: Path) -> Bytes | None:
    """Call `read`, and return None for a missing file and no bytes for an unreadable one.

    An unreadable file thus counts as one damaged record, and not as a failure of the tier.
    """
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except OSError:
        return b""
