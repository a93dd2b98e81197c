"""A cache folder. Its files are the only truth, so there is no index to fall out of step."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from kvboost.cache.store.record import FORMAT, Bytes, head_size
from kvboost.cache.store.tier import FIRST_BYTES
from kvboost.errors import StorageError

OWN_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.kv")
UNFINISHED, LOCK, LOCK_SECONDS = "unfinished.tmp", "lock", 5


class Folder:
    """Only plain files with KVBoost's own names, in its own subfolder, are read or deleted."""

    def __init__(self, top: Path) -> None:
        self.path = top / f"kvboost-v{FORMAT}"
        for other in top.glob("kvboost-v*"):
            found = re.fullmatch(r"kvboost-v(\d{1,9})", other.name)
            if found and int(found[1]) > FORMAT:
                raise StorageError(
                    f"{top} has format {found[1]}, and this KVBoost knows format {FORMAT}, so it "
                    "is left untouched; upgrade KVBoost or choose another folder"
                )

    def names(self) -> set[str]:
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            own = (each for each in entries if OWN_NAME.fullmatch(each.name))
            return {each.name for each in own if each.is_file(follow_symlinks=False)}
        return set()

    def stats(self, names: Iterable[str]) -> dict[str, os.stat_result]:
        found = {}
        for name in names:
            with suppress(FileNotFoundError):
                found[name] = (self.path / name).stat()
        return found

    def head(self, name: str) -> Bytes | None:
        def start_of(path: Path) -> bytes:
            with path.open("rb") as file:
                start = file.read(FIRST_BYTES)
                return start + file.read(max(0, head_size(start) - len(start)))

        return _tolerantly(start_of, self.path / name)

    def read(self, name: str) -> Bytes | None:
        """Not through a mapping, which kills its process if the file is cut short meanwhile."""
        return _tolerantly(lambda path: np.fromfile(path, np.uint8).data, self.path / name)

    def touch(self, name: str) -> None:
        with suppress(OSError):  # a folder that is read-only still serves
            os.utime(self.path / name, ns=(time.time_ns(),) * 2)  # finer than the system's own

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time, so that the quota holds across processes."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        with FileLock(self.path / LOCK, LOCK_SECONDS, mode=0o600):
            (self.path / UNFINISHED).unlink(missing_ok=True)  # its writer was killed
            yield

    def discard_unfinished(self) -> None:
        if (self.path / UNFINISHED).exists():
            with self.locked():
                pass

    def write(self, name: str, record: Bytes) -> None:
        """While `locked`."""
        unfinished = self.path / UNFINISHED
        try:
            descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "wb") as file:
                file.write(record)
            unfinished.replace(self.path / name)
        finally:
            unfinished.unlink(missing_ok=True)


def _tolerantly(read: Callable[[Path], Bytes], path: Path) -> Bytes | None:
    """A file that cannot be read is one damaged record, not a failing tier."""
    try:
        return read(path)
    except FileNotFoundError:
        return None
    except OSError:
        return b""
