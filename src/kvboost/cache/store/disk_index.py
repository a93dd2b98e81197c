"""The disk tier's index, in SQLite, so that no lookup or write has to list the folder.

The records are the truth. The index only names candidates, whose headers are then read and checked,
and it is rebuilt from them if it is missing or damaged.
"""

import json
import os
import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from kvboost.arrays import Ints, common_prefix, window_hashes
from kvboost.cache.index import PrefixHasher, root_key
from kvboost.cache.index.anchors import MAX_CANDIDATES, STRIDE, WINDOW
from kvboost.cache.store.record import RecordHeader, hash_namespace
from kvboost.cache.store.tier import READ_AHEAD_RECORDS, Query, Totals

# Change this name whenever the schema or the anchors' hashes change.
INDEX_NAME = "index-1.sqlite"
BUSY_SECONDS, MAX_PARAMETERS = 5, 256

# A rollback journal, unlike WAL, works on a network file system.
_SETTINGS = "journal_mode = TRUNCATE", "synchronous = OFF", "secure_delete = ON"
_SCHEMA = """
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, name TEXT UNIQUE, fingerprint BLOB, size INTEGER, used INTEGER,
    expires REAL, namespace BLOB, parent BLOB, key BLOB, is_snapshot INTEGER, tokens BLOB);
CREATE INDEX IF NOT EXISTS by_parent ON records (fingerprint, parent, is_snapshot, tokens);
CREATE INDEX IF NOT EXISTS by_namespace ON records (fingerprint, namespace);
CREATE INDEX IF NOT EXISTS by_expiry ON records (fingerprint, expires);
CREATE INDEX IF NOT EXISTS by_use ON records (used);
CREATE TABLE IF NOT EXISTS anchors (
    hash INTEGER, record INTEGER, PRIMARY KEY (hash, record)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS parent_ends (position INTEGER PRIMARY KEY);
CREATE TABLE IF NOT EXISTS totals (
    fingerprint BLOB PRIMARY KEY, chunks INTEGER, tokens INTEGER, snapshots INTEGER, bytes INTEGER);
CREATE TABLE IF NOT EXISTS folder (id INTEGER PRIMARY KEY, stamp INTEGER);
COMMIT;
"""

# One lock for all indexes, which a fork waits for. A child that began in the middle of a
# transaction would take the database to be locked for ever.
_IN_SQLITE = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_IN_SQLITE.acquire,
        after_in_parent=_IN_SQLITE.release,
        after_in_child=_IN_SQLITE.release,
    )


class StoredFile(NamedTuple):
    name: str
    size: int
    used: int  # in nanoseconds since 1970
    header: RecordHeader | None  # None if it is damaged


class DiskIndex:
    """Finds the files of a folder by text, by age and by expiry. Any thread may call it."""

    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path, BUSY_SECONDS, check_same_thread=False)
        weakref.finalize(self, self._db.close).atexit = False  # writes may follow at exit
        for setting in _SETTINGS:
            self._rows(f"PRAGMA {setting}")
        if not self._rows("SELECT 1 FROM sqlite_master WHERE name = 'folder'"):
            with _IN_SQLITE:
                self._db.executescript(_SCHEMA)

    # Changes. The caller holds the folder's lock, except for `touch`.

    def add(self, files: Iterable[StoredFile]) -> None:
        with self._transaction() as db:
            for name, size, used, header in files:
                self._remove(name)
                fingerprint = bytes.fromhex(name[:32])
                # A damaged file counts toward the quota, and is deleted like an expired one.
                expires, keys, is_snapshot, tokens = 0.0, (b"", b"", b""), False, b""
                if header:
                    expires, keys = (
                        header.expires,
                        (header.namespace_hash, header.parent, header.key),
                    )
                    is_snapshot, tokens = header.is_snapshot, _blob(header.tokens)
                    end = header.position + is_snapshot
                    db.execute("INSERT OR IGNORE INTO parent_ends VALUES (?)", [end])
                row = db.execute(
                    "INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (name, fingerprint, size, used, expires, *keys, is_snapshot, tokens),
                )
                self._account(1, row.lastrowid, fingerprint, size, keys[0], is_snapshot, tokens)

    def remove(self, names: Iterable[str]) -> None:
        with self._transaction():
            for name in names:
                self._remove(name)

    def touch(self, times: Iterable[tuple[int, str]]) -> None:
        with self._transaction() as db:
            db.executemany("UPDATE records SET used = ? WHERE name = ?", times)

    def set_stamp(self, stamp: int) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO folder VALUES (0, ?)", [stamp])

    # Lookups.

    def stamp(self) -> int | None:
        """Return the folder's modification time when the index last agreed with it."""
        return next(iter(self._column("SELECT stamp FROM folder")), None)

    def names(self, fingerprint: bytes | None = None, limit: int = -1) -> list[str]:
        if fingerprint is None:
            return self._column("SELECT name FROM records LIMIT ?", limit)
        query = "SELECT name FROM records WHERE fingerprint = ? AND NOT is_snapshot LIMIT ?"
        return self._column(query, fingerprint, limit)

    def fingerprints(self) -> set[bytes]:
        return set(self._column("SELECT fingerprint FROM totals WHERE chunks + snapshots"))

    def totals(self, fingerprint: bytes) -> Totals:
        query = "SELECT chunks, tokens, snapshots FROM totals WHERE fingerprint = ?"
        return Totals(*next(iter(self._rows(query, fingerprint)), ()))

    def used_bytes(self, without: str = "") -> int:
        """Return the size of the files of all models, except the one that is named."""
        replaced = self._column("SELECT size FROM records WHERE name = ?", without)
        return int(sum(self._column("SELECT bytes FROM totals")) - sum(replaced))

    def least_recently_used(self, count: int, without: str) -> list[tuple[str, int]]:
        query = "SELECT name, size FROM records WHERE name != ? ORDER BY used LIMIT ?"
        return self._rows(query, without, count)

    def expired(self, fingerprint: bytes, now: float, limit: int) -> list[str]:
        query = "SELECT name FROM records WHERE fingerprint = ? AND expires <= ? LIMIT ?"
        return self._column(query, fingerprint, now, limit)

    def candidates(self, fingerprint: bytes, query: Query) -> list[str]:
        """Return the names of the records that may serve a prompt."""
        namespace = hash_namespace(query.namespace)
        sql = "SELECT 1 FROM records WHERE fingerprint = ? AND namespace = ? LIMIT 1"
        if not self._rows(sql, fingerprint, namespace):
            return []
        names = [*self._along_prefix(fingerprint, query)]
        if query.moved_from is not None:
            hashes = _anchor_hashes(fingerprint, namespace, query.tokens[query.moved_from :])
            names += self._around_anchors(fingerprint, hashes)
        return list(dict.fromkeys(names))

    def _along_prefix(self, fingerprint: bytes, query: Query) -> Iterator[str]:
        """Yield the chunks and snapshots that continue any prefix, and a few after the last."""
        tokens, offset, last_key = query.tokens, query.offset, None
        root = root_key(query.namespace, offset)
        hasher, sql = PrefixHasher(root, tokens), "SELECT position - ?1 FROM parent_ends"
        ends = self._column(f"{sql} WHERE position BETWEEN ?1 AND ?2", offset, offset + len(tokens))
        parents = {hasher.key_at(end) if end else root: end for end in ends}
        siblings = "FROM records WHERE fingerprint = ? AND parent = ?"
        for parent in self._with_children(fingerprint, [*parents]):
            end = parents[parent]
            yield from self._column(
                f"SELECT name {siblings} AND is_snapshot = 1", fingerprint, parent
            )
            # As in the trie, the sibling that shares the most tokens sorts next to them.
            for side in "< ? ORDER BY tokens DESC", ">= ? ORDER BY tokens":
                sql = f"SELECT name, key, tokens {siblings} AND is_snapshot = 0 AND tokens {side}"
                rows = self._rows(f"{sql} LIMIT 1", fingerprint, parent, _blob(tokens[end:]))
                for name, key, stored in rows:
                    if common_prefix(np.frombuffer(stored, "<i4"), tokens[end:]):
                        last_key = key
                        yield name
        for _ in range(READ_AHEAD_RECORDS):
            sql = f"SELECT name, key {siblings} AND is_snapshot = 0 LIMIT 1"
            if not (rows := self._rows(sql, fingerprint, last_key)):
                return
            name, last_key = rows[0]
            yield name

    def _with_children(self, fingerprint: bytes, keys: list[bytes]) -> Iterator[bytes]:
        """Yield, in order, those of the keys that are the parent of some record."""
        for start in range(0, len(keys), MAX_PARAMETERS):
            batch = keys[start : start + MAX_PARAMETERS]
            sql = f"""SELECT column1 FROM (VALUES {", ".join(["(?)"] * len(batch))}) WHERE EXISTS (
                SELECT 1 FROM records WHERE fingerprint = ? AND parent = column1)"""
            yield from filter(set(self._column(sql, *batch, fingerprint)).__contains__, batch)

    def _around_anchors(self, fingerprint: bytes, hashes: list[int]) -> Iterator[str]:
        """Yield the newest records with each anchor, and those into which a match may extend."""
        sql = """SELECT name, parent, key FROM records WHERE id IN (
            SELECT record FROM json_each(?1) CROSS JOIN anchors ON hash = value AND record IN (
                SELECT record FROM anchors WHERE hash = value ORDER BY record DESC LIMIT ?2))"""
        for name, parent, key in self._rows(sql, json.dumps(hashes), 2 * MAX_CANDIDATES):
            yield name
            before = f"{fingerprint.hex()}-{parent.hex()}.kv"
            yield from self._column("SELECT name FROM records WHERE name = ?", before)
            after = "WHERE fingerprint = ? AND parent = ? AND is_snapshot = 0 LIMIT ?"
            yield from self._column(
                f"SELECT name FROM records {after}", fingerprint, key, MAX_CANDIDATES
            )

    def _remove(self, name: str) -> None:
        columns = "id, fingerprint, size, namespace, is_snapshot, tokens"
        found = self._db.execute(f"SELECT {columns} FROM records WHERE name = ?", [name])
        for row in found.fetchall():
            self._db.execute("DELETE FROM records WHERE id = ?", row[:1])
            self._account(-1, *row)

    def _account(
        self,
        sign: int,
        record: int | None,
        fingerprint: bytes,
        size: int,
        namespace: bytes,
        is_snapshot: bool,
        blob: bytes,
    ) -> None:
        """Add a record to the anchors and the totals, or with a `sign` of -1 take it out."""
        tokens, db = np.frombuffer(blob, "<i4"), self._db
        anchors = [(x, record) for x in _anchor_hashes(fingerprint, namespace, tokens)[::STRIDE]]
        if sign > 0:
            db.executemany("INSERT OR IGNORE INTO anchors VALUES (?, ?)", anchors)
        else:
            db.executemany("DELETE FROM anchors WHERE hash = ? AND record = ?", anchors)
        counts = (0, 0, 1, size) if is_snapshot else (1, len(tokens), 0, size)
        db.execute(
            """INSERT INTO totals VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (fingerprint) DO UPDATE
            SET chunks = chunks + ?2, tokens = tokens + ?3, snapshots = snapshots + ?4,
                bytes = bytes + ?5""",
            (fingerprint, *(sign * count for count in counts)),
        )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with _IN_SQLITE, self._db:
            yield self._db

    def _rows(self, sql: str, *values: object) -> list[Any]:
        parameters: Sequence[Any] = values
        with _IN_SQLITE:
            return self._db.execute(sql, parameters).fetchall()

    def _column(self, sql: str, *values: object) -> list[Any]:
        return [value for (value,) in self._rows(sql, *values)]


def _blob(tokens: Ints) -> bytes:
    return tokens.astype("<i4", copy=False).tobytes()


def _anchor_hashes(fingerprint: bytes, namespace: bytes, tokens: Ints) -> list[int]:
    seed = xxh3_64_intdigest(fingerprint + namespace)
    return list(window_hashes(tokens, WINDOW, seed).view(np.int64).tolist())
