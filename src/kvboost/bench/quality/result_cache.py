"""Stores answers on disk, so that a long run can resume and each full prefill runs once."""

import json
import sqlite3
from hashlib import blake2b
from pathlib import Path
from typing import Any

from kvboost.errors import OptionError


class ResultCache:
    """A SQLite table of results, each a JSON value with optional bytes.

    An entry's key is the hash of `inputs`, which must include everything that determines it.
    """

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60)
            self._database.execute(
                "create table if not exists answers (key blob primary key, json text, data blob)"
            )
        except (OSError, sqlite3.Error) as error:
            raise OptionError(f"cannot keep answers in {path}: {error}") from None

    def get(self, *inputs: object) -> tuple[Any, bytes] | None:
        query = "select json, data from answers where key = ?"
        row = self._database.execute(query, [_key(inputs)]).fetchone()
        return (json.loads(row[0]), row[1]) if row else None

    def put(self, *inputs: object, value: Any, data: bytes = b"") -> None:
        with self._database:
            row = _key(inputs), json.dumps(value), data
            self._database.execute("insert or replace into answers values (?, ?, ?)", row)

    def close(self) -> None:
        self._database.close()


def _key(inputs: object) -> bytes:
    return blake2b(json.dumps(inputs).encode(), digest_size=16).digest()
