"""Measuring in a process of its own, which starts with no memory in use and nothing cached."""

import os
import re
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from transformers.utils import logging


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn"), _isolate) as process:
        return process.submit(work, *arguments).result()


def peak_memory() -> int:
    """This process's most resident bytes."""
    status = Path("/proc/self/status")  # Linux's `getrusage` would count the parent's peak
    if found := status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text()):
        return 1024 * int(found[1])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def forget_pages(descriptor: int) -> None:
    """So that a file is read from the disk, and not from the system's cache."""
    if hasattr(os, "posix_fadvise"):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _isolate() -> None:
    logging.disable_progress_bar()
    for name in ("KVBOOST_DISK_CACHE_DIR", "KVBOOST_REMOTE_CACHE"):
        os.environ.pop(name, None)
