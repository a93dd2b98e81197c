"""File-backed memory for offloaded weights and KV, which takes RAM only while it is in use."""

import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from kvboost.errors import OptionError
from kvboost.kernels.pages import HUGE_PAGE, advise

POPULATE_READ = 22  # Linux's MADV_POPULATE_READ, which Python's `mmap` does not name


class SpillFile:
    """A memory-mapped scratch file.

    It has no name, so nothing else can change it, and it disappears with the process.
    """

    def __init__(self, folder: str | None) -> None:
        # The default is not the temporary folder, which is often in RAM.
        self._folder = Path(folder or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._option_error(error) from None
        weakref.finalize(self, self.file.close)
        self._size = 0

    @property
    def free_bytes(self) -> int:
        """The free bytes on the file's disk."""
        return shutil.disk_usage(self._folder).free

    def append(self, data: Tensor) -> Tensor:
        """Write the bytes `data` to the file, and return them as a tensor mapped from it."""
        memory = self.reserve(len(data))
        try:
            self.file.seek(self._size - len(data))
            remaining = data.numpy().data
            while remaining:
                remaining = remaining[self.file.write(remaining) :]
        except OSError as error:
            raise self._option_error(error) from None
        return memory

    def reserve(self, count: int) -> Tensor:
        """Extend the file by `count` bytes, and return them as a mapped tensor.

        The disk space is allocated now, because a write to a mapped page on a full disk would kill
        the process.
        """
        start = self._size + -self._size % HUGE_PAGE
        try:
            if count > self.free_bytes:  # rather than fill the disk to find out
                raise OSError(errno.ENOSPC, f"it has no room for {count:,} more bytes")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.file.fileno(), start, count)
            # Windows cannot resize a file that is mapped, but extends it for a new mapping.
            if sys.platform != "win32":
                self.file.truncate(start + count)
            memory = mmap.mmap(self.file.fileno(), count, offset=start)
        except OSError as error:
            raise self._option_error(error) from None
        self._size = start + count
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _option_error(self, error: OSError) -> OptionError:
        return OptionError(
            f"cannot spill to {self._folder}: {error.strerror}; give another spill_dir"
        )


def page_in(spilled: Tensor) -> None:
    """Read a mapped tensor into RAM ahead of its use."""
    if sys.platform == "linux" and advise(spilled.data_ptr(), spilled.nbytes, POPULATE_READ):
        return
    if sys.platform != "win32":  # which has no `madvise`, and pages the file as it sees fit
        advise(spilled.data_ptr(), spilled.nbytes, mmap.MADV_WILLNEED)


def page_out(spilled: Tensor) -> None:
    """Drop a tensor's pages from RAM. It must be file-backed, or it loses its content."""
    if sys.platform != "win32":
        advise(spilled.data_ptr(), spilled.nbytes, mmap.MADV_DONTNEED)
