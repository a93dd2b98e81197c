"""Makes Linux look like Windows to KVBoost, in any Python that has this folder on its path.

KVBoost's modules import copies of the standard modules that lack what Windows lacks, while other
packages see the real ones. Files of the disk tier follow Windows' rule that an open file can be
neither deleted nor replaced.
"""

import builtins
import errno
import mmap
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import psutil

MISSING_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"}
MISSING_NAMES = {
    "mmap": r"MADV_.*|MAP_.*|PROT_.*",
    "os": r"fork.*|register_at_fork|posix_.*|POSIX_.*|sched_.*|killpg|[gs]et(e?[ug]id|pg.*|sid)|"
    r"getloadavg|sysconf|uname|f?statvfs|p(read|write)v?|fdatasync|f?chown|mkfifo|nice|wait[34]|"
    r"O_(CLOEXEC|DIRECT.*|NOFOLLOW|NONBLOCK|SYNC|TMPFILE)",
    "select": r"e?poll",
    "signal": r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).*|alarm|pause|pthread_.*|.etitimer",
    "socket": r"AF_UNIX|TCP_USER_TIMEOUT|SO_REUSEPORT",
    "ctypes": r"RTLD_NOW",
    "sys": r"abiflags",
}
real_import = builtins.__import__


def windows_mmap(descriptor, length, *, access=mmap.ACCESS_DEFAULT, offset=0):
    """Map a file as Windows does, which takes no flags, and extends a file that is too short."""
    if descriptor >= 0 and os.fstat(descriptor).st_size < offset + length:
        os.ftruncate(descriptor, offset + length)
    return mmap.mmap(descriptor, length, access=access, offset=offset)


class WindowsLibrary:
    def __init__(self, name):
        raise TypeError(f"Windows cannot look up Unix functions in {name}")


REPLACED = {"sys.platform": "win32", "mmap.mmap": windows_mmap, "ctypes.CDLL": WindowsLibrary}


class OnWindows(ModuleType):
    def __getattr__(self, name):
        if re.fullmatch(MISSING_NAMES[self.__name__], name):
            raise AttributeError(f"Windows has no {self.__name__}.{name}")
        return REPLACED.get(f"{self.__name__}.{name}") or getattr(sys.modules[self.__name__], name)


def windows_import(name, globals=None, locals=None, fromlist=(), level=0):
    if "/src/kvboost/" in ((globals or {}).get("__file__") or ""):
        if name in MISSING_MODULES:
            raise ModuleNotFoundError(f"Windows has no module {name}")
        if name in MISSING_NAMES:
            real_import(name)
            return OnWindows(name)
    return real_import(name, globals, locals, fromlist, level)


def refuse_open_files(event, arguments):
    if event in ("os.remove", "os.rename"):
        changed = {str(x) for x in arguments[:2] if str(x).endswith((".kv", ".tmp", ".sqlite"))}
        for link in Path("/proc/self/fd").iterdir() if changed else ():
            with suppress(FileNotFoundError):
                if str(link.readlink()) in changed:
                    raise PermissionError(errno.EACCES, "the file is in use", arguments[0])


builtins.__import__ = windows_import
sys.addaudithook(refuse_open_files)
sys.modules["kvboost.kernels._native"] = None
type(psutil.Process().memory_info()).peak_wset = property(lambda memory: memory.rss)
