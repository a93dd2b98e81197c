"""The start-up cache: one small JSON file that remembers model fingerprints between processes.

A file that is missing, damaged or read-only only means that a fingerprint is computed again.
"""

import json
import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from platformdirs import user_cache_path

VARIABLE, FILE_NAME = "KVBOOST_STARTUP_CACHE", "fingerprints.json"
MAX_ENTRIES = 256  # the oldest go first
FILE_ERRORS = OSError, RuntimeError, ValueError  # RuntimeError: no home folder, or deep nesting


def recall(key: bytes) -> bytes | None:
    """Return the value that was stored under `key`, or None if there is no intact one."""
    entry = _read().get(key.hex())
    with suppress(ValueError):
        value = bytes.fromhex(str(entry).partition(" ")[0])
        if entry == _entry(key, value):
            return value
    return None


def remember(key: bytes, value: bytes) -> None:
    """Store a value atomically. Of two processes that store at once, one may lose its entry."""
    with suppress(*FILE_ERRORS):
        if path := _path():
            entries = [*_read().items(), (key.hex(), _entry(key, value))]
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with TemporaryDirectory(dir=path.parent) as folder:
                (unfinished := Path(folder, FILE_NAME)).touch(0o600)
                unfinished.write_text(json.dumps(dict(entries[-MAX_ENTRIES:]), indent=0))
                unfinished.replace(path)


def _entry(key: bytes, value: bytes) -> str:
    """Return the value with a checksum, which also ties it to its key."""
    return f"{value.hex()} {sha256(key + value).hexdigest()[:16]}"


def _read() -> dict[str, object]:
    with suppress(*FILE_ERRORS):
        if (path := _path()) and isinstance(entries := json.loads(path.read_bytes()), dict):
            return entries
    return {}


def _path() -> Path | None:
    if (folder := os.environ.get(VARIABLE, "")).lower() in ("off", "0", "false"):
        return None
    return Path(folder or user_cache_path("kvboost", appauthor=False)).expanduser() / FILE_NAME
