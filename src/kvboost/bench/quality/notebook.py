"""Keeps answers on disk, so that a long run resumes and full reads are made once."""

import json
import sqlite3
from hashlib import blake2b
from pathlib import Path
from typing import Any

from kvboost.errors import OptionError


class Notebook:
    """An entry is JSON and some bytes, under the hash of all that decides them."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60)
            self._database.execute(
                "create table if not exists answers (key blob primary key, json text, data blob)"
            )
        except (OSError, sqlite3.Error) as error:
            raise OptionError(f"cannot keep answers in {path}: {error}") from None

    def get(self, *about: object) -> tuple[Any, bytes] | None:
        query = "select json, data from answers where key = ?"
        row = self._database.execute(query, [_key(about)]).fetchone()
        return (json.loads(row[0]), row[1]) if row else None

    def put(self, *about: object, value: Any, data: bytes = b"") -> None:
        with self._database:
            row = _key(about), json.dumps(value), data
            self._database.execute("insert or replace into answers values (?, ?, ?)", row)

    def close(self) -> None:
        self._database.close()


def _key(about: object) -> bytes:
    return blake2b(json.dumps(about).encode(), digest_size=16).digest()
