"""Memory that is a file, so that it takes room only while it is in use."""

import errno
import mmap
import os
import shutil
import tempfile
import weakref
from pathlib import Path

import torch
from torch import Tensor

from kvboost.errors import OptionError
from kvboost.kernels.pages import HUGE_PAGE, advise

POPULATE_READ = 22  # Linux's advice, which Python's `mmap` does not name


class SpillFile:
    """It has no name, so nothing else can change it, and it is gone with the process."""

    def __init__(self, folder: str | None) -> None:
        # Not the temporary folder, which is often memory itself.
        self._folder = Path(folder or os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self.file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        except OSError as error:
            raise self._refusal(error) from None
        weakref.finalize(self, self.file.close)
        self._size = 0

    @property
    def room(self) -> int:
        return shutil.disk_usage(self._folder).free

    def append(self, data: Tensor) -> Tensor:
        """The same bytes, from the file."""
        memory = self.reserve(len(data))
        try:
            self.file.seek(self._size - len(data))
            left = data.numpy().data
            while left:
                left = left[self.file.write(left) :]
        except OSError as error:
            raise self._refusal(error) from None
        return memory

    def reserve(self, count: int) -> Tensor:
        """The disk's room is taken now: a mapped page that found none would kill the process."""
        start = self._size + -self._size % HUGE_PAGE
        try:
            if count > self.room:  # rather than fill the disk to find out
                raise OSError(errno.ENOSPC, f"it has no room for {count:,} more bytes")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.file.fileno(), start, count)
            self.file.truncate(start + count)
            memory = mmap.mmap(self.file.fileno(), count, offset=start)
        except OSError as error:
            raise self._refusal(error) from None
        self._size = start + count
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _refusal(self, error: OSError) -> OptionError:
        return OptionError(
            f"cannot spill to {self._folder}: {error.strerror}; give another spill_dir"
        )


def page_in(spilled: Tensor) -> None:
    if not advise(spilled.data_ptr(), spilled.nbytes, POPULATE_READ):
        advise(spilled.data_ptr(), spilled.nbytes, mmap.MADV_WILLNEED)


def page_out(spilled: Tensor) -> None:
    """Only for a file's memory, which keeps its content. Any other would lose it."""
    advise(spilled.data_ptr(), spilled.nbytes, mmap.MADV_DONTNEED)
