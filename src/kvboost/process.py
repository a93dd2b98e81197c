"""Keeps KVBoost's threads and OpenMP's safe when Python exits or the process forks."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

OWN_THREADS = "kvboost-"  # the prefix of the names of KVBoost's threads


def python_is_exiting() -> bool:
    """Return whether the program's own threads have ended, so that only KVBoost's are left."""
    return not threading.main_thread().is_alive() and not any(
        thread.is_alive() and not thread.daemon and not thread.name.startswith(OWN_THREADS)
        for thread in threading.enumerate()
    )


def start_thread(
    work: Callable[[], object], name: str, *, daemon: bool = True
) -> threading.Thread | None:
    """Start and return a thread. If Python is exiting, do the work at once and return None."""
    if not python_is_exiting():
        thread = threading.Thread(target=work, name=name, daemon=daemon)
        with suppress(RuntimeError):  # Python 3.12 starts none once the main thread has ended
            thread.start()
            return thread
    work()
    return None


def openmp_runtime() -> ctypes.CDLL | None:
    """Return a handle to the OpenMP runtime that torch calls, if it is imported and has one.

    No library is loaded: a lookup in torch's extension also searches what that depends on.
    """
    extension = getattr(sys.modules.get("torch._C"), "__file__", None)
    if not extension or sys.platform == "win32":
        return None
    # Linux binds torch to the global scope first, which holds any runtime in LD_PRELOAD. macOS
    # binds it to the library that it was linked with, whichever others are loaded.
    scopes = [extension] if sys.platform == "darwin" else [None, extension]
    return next((x for x in map(ctypes.CDLL, scopes) if hasattr(x, "omp_get_num_threads")), None)


def _end_openmp_threads() -> None:
    """End this thread's OpenMP team, for which a forked child would wait for ever."""
    if pause := getattr(openmp_runtime(), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_openmp_threads)
