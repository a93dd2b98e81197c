"""Runs a measurement in a new process, which starts with no memory in use and nothing cached."""

import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from transformers.utils import logging

from kvboost.errors import KVBoostError
from kvboost.options import Options


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call `work(*arguments)` in a spawned process, and return its result.

    That process takes no engine options from the environment, so that `work` can turn one off.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), _isolate) as process:
        try:
            return process.submit(work, *arguments).result()
        except BrokenProcessPool:
            raise KVBoostError(
                "the benchmark's process ended without a result; it may have run out of memory"
            ) from None


def peak_memory() -> int:
    """Return the peak resident memory of this process, in bytes."""
    status = Path("/proc/self/status")  # Linux's `getrusage` would count the parent's peak
    if match := status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text()):
        return 1024 * int(match[1])
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def drop_from_page_cache(descriptor: int) -> None:
    """Drop a file from the OS page cache, so that the next read comes from the disk."""
    if sys.platform == "linux":
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _isolate() -> None:
    logging.disable_progress_bar()
    Options.pop_environment()
