"""An in-memory index of one tier's record headers, so that matching a prompt needs no I/O."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Anchors, Chunk, Namespace, PrefixHasher, Trie, root_key
from kvboost.cache.store.record import RecordHeader, hash_namespace
from kvboost.cache.store.tier import Address


@dataclass(frozen=True, eq=False)
class Entry:
    """One record in a tier, as the catalog knows it."""

    address: Address
    header: RecordHeader
    chunk: Chunk  # stands in the trie and the anchors, with the entry's number in every slot
    added_at: float = field(default_factory=lambda: time.time())


@dataclass(frozen=True)
class Hit:
    """An entry that has KV for the prompt's tokens from `start` to `end`."""

    entry: Entry
    start: int
    end: int


class Catalog:
    """Finds exact prefixes and moved text among a tier's records.

    It assumes nothing about chunk boundaries, since any process may have written the records.
    """

    def __init__(self) -> None:
        self.by_address: dict[Address, Entry] = {}
        self.tokens = 0
        self.namespaces: Counter[bytes] = Counter()  # the records of each, by its hash
        self._by_number: dict[int, Entry] = {}
        self._numbers = count()
        self._trie = Trie()
        self._anchors = Anchors(self._trie)
        self._start_positions: Counter[int] = Counter()
        self._next_expiry = math.inf
        self._snapshots: dict[bytes, Entry] = {}  # by the key of their text. They are in no trie
        self._snapshot_positions: Counter[int] = Counter()

    @property
    def num_snapshots(self) -> int:
        return len(self._snapshots)

    def contains(self, header: RecordHeader) -> bool:
        """Return whether storing this record would add nothing to the tier."""
        if header.is_snapshot:
            entry = self._snapshots.get(header.parent)
            return entry is not None and entry.header.expires == header.expires
        if chunk := self._trie.by_key.get(header.key):
            if chunk.position != header.position:
                return chunk.position < header.position
            return chunk.expires == header.expires
        return self._trie.closest_child(header.parent, header.tokens)[1] == len(header.tokens)

    def add(self, address: Address, header: RecordHeader) -> list[Address]:
        """Add a record, and return the addresses of the records that it supersedes."""
        if self.contains(header):
            return []
        self.remove(address)
        superseded = [self._remove(chunk) for chunk in self._superseded_by(header)]
        number, tokens = next(self._numbers), header.tokens
        chunk = header.chunk(header.namespace_hash, np.broadcast_to(number, len(tokens)))
        self._next_expiry = min(self._next_expiry, header.expires)
        entry = self.by_address[address] = self._by_number[number] = Entry(address, header, chunk)
        self.namespaces[header.namespace_hash] += 1
        if header.is_snapshot:
            self._snapshots[header.parent] = entry
            self._snapshot_positions[header.position] += 1
        else:
            self._trie.add(chunk)
            self._anchors.add(chunk, tokens, 0)
            self._start_positions[header.position] += 1
            self.tokens += len(tokens)
        return superseded

    def remove(self, address: Address) -> bool:
        """Remove a record, and return whether it was in the catalog."""
        if entry := self.by_address.get(address):
            self._remove(entry.chunk)
        return entry is not None

    def pop_expired(self) -> list[Address]:
        """Remove the expired records, and return their addresses."""
        if self._next_expiry > (now := time.time()):
            return []
        chunks = [entry.chunk for entry in self.by_address.values()]
        self._next_expiry = min(
            [math.inf, *(chunk.expires for chunk in chunks if chunk.expires > now)]
        )
        return [self._remove(chunk) for chunk in chunks if chunk.expires <= now]

    def exact_hits(
        self, namespace: Namespace, tokens: Ints, offset: int, prefix_length: int
    ) -> list[Hit]:
        """Return, in order, the hits that extend an exact prefix of `prefix_length` tokens."""
        hits = []
        for hit in self.hits_along(namespace, tokens, offset):
            if hit.start > prefix_length:
                break
            if hit.end > prefix_length:
                prefix_length = hit.end
                hits.append(hit)
        return hits

    def hits_along(self, namespace: Namespace, tokens: Ints, offset: int) -> Iterator[Hit]:
        """Yield the longest exact hit at each position where a record begins, even after a gap."""
        root = root_key(namespace, offset)
        keys = PrefixHasher(root, tokens)
        for start in sorted(
            at - offset for at in self._start_positions if 0 <= at - offset < len(tokens)
        ):
            parent = keys.key_at(start) if start else root
            chunk, shared = self._trie.closest_child(parent, tokens[start:])
            if chunk and chunk.position == offset + start:
                yield Hit(self._entry(chunk), start, start + shared)

    def snapshots_along(self, namespace: Namespace, tokens: Ints, offset: int) -> list[Hit]:
        """Return the snapshots of prefixes of `tokens` in order, as hits on their last tokens."""
        keys, hits = PrefixHasher(root_key(namespace, offset), tokens), []
        for at in sorted(
            x - offset for x in self._snapshot_positions if 0 <= x - offset < len(tokens)
        ):
            entry = self._snapshots.get(keys.key_at(at + 1))
            if entry and (entry.header.position, *entry.header.tokens) == (offset + at, tokens[at]):
                hits.append(Hit(entry, at, at + 1))
        return hits

    def addresses(self, keys: Iterable[bytes]) -> list[Address]:
        """Return the addresses of the records with these chunk keys, skipping unknown keys."""
        return [self._entry(chunk).address for chunk in map(self._trie.by_key.get, keys) if chunk]

    def snapshot_addresses(self, keys: Iterable[bytes]) -> list[Address]:
        """Return the addresses of the snapshots of the texts with these keys, if there are any."""
        return [entry.address for entry in map(self._snapshots.get, keys) if entry]

    def moved_hits(self, namespace: Namespace, tokens: Ints, start: int) -> list[Hit]:
        """Return the records that hold text found at any offset of `tokens`, from `start` on."""
        hits = []
        for match in self._anchors.find(hash_namespace(namespace), tokens, start):
            found = np.unique(match.slots, return_index=True, return_counts=True)
            for number, at, length in zip(*(array.tolist() for array in found), strict=True):
                first = match.start + at
                hits.append(Hit(self._by_number[number], first, first + length))
        return hits

    def successors(self, entry: Entry, limit: int) -> list[Entry]:
        """Return up to `limit` entries that follow `entry` in the stored text.

        Where stored texts diverge, it takes the branch that was loaded most often.
        """
        chunks = [entry.chunk]
        while len(chunks) <= limit and (children := self._trie.children(chunks[-1].key)):
            chunks.append(max(children, key=lambda child: (child.uses, child.slots[0])))
        return [self._entry(chunk) for chunk in chunks[1:]]

    def _entry(self, chunk: Chunk) -> Entry:
        return self._by_number[int(chunk.slots[0])]

    def _superseded_by(self, header: RecordHeader) -> Iterator[Chunk]:
        """Yield the chunks that a new record replaces. Each must be removed before the next."""
        if header.is_snapshot:
            if entry := self._snapshots.get(header.parent):
                yield entry.chunk
            return
        if same_key := self._trie.by_key.get(header.key):
            yield same_key
        sibling, shared = self._trie.closest_child(header.parent, header.tokens)
        if sibling and shared in (len(sibling.tokens), len(header.tokens)):
            yield sibling

    def _remove(self, chunk: Chunk) -> Address:
        entry = self._by_number.pop(int(chunk.slots[0]))
        del self.by_address[entry.address]
        if entry.header.is_snapshot:
            del self._snapshots[chunk.parent]
        else:
            self._trie.remove(chunk)
            self._anchors.remove(chunk)
            self.tokens -= len(chunk.tokens)
        positions = self._snapshot_positions if entry.header.is_snapshot else self._start_positions
        _decrement(positions, chunk.position)
        _decrement(self.namespaces, entry.header.namespace_hash)
        return entry.address


def _decrement(counts: Counter[Any], key: object) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
