"""What one tier holds, by its labels, so that matching a prompt costs no trip to the tier."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.index import Anchors, Chunk, Keys, Namespace, Trie, root_key
from kvboost.cache.store.record import RecordHeader, owner_of
from kvboost.cache.store.tier import Address


@dataclass(frozen=True, eq=False)
class Entry:
    address: Address
    label: RecordHeader
    chunk: Chunk  # for the trie and the anchors; all its slots are the entry's number
    entered: float = field(default_factory=lambda: time.time())


@dataclass(frozen=True)
class Hit:
    """An entry has KV for the prompt's tokens from `start` up to `end`."""

    entry: Entry
    start: int
    end: int


class Catalog:
    """Records may have been cut in any way, by any process."""

    def __init__(self) -> None:
        self.by_address: dict[Address, Entry] = {}
        self.tokens = 0
        self._by_number: dict[int, Entry] = {}
        self._numbers = count()
        self._trie = Trie()
        self._anchors = Anchors(self._trie)
        self._starts: Counter[int] = Counter()
        self._soonest = math.inf

    def holds(self, label: RecordHeader) -> bool:
        """Whether storing it would add nothing."""
        if chunk := self._trie.by_key.get(label.key):
            if chunk.position != label.position:
                return chunk.position < label.position
            return chunk.expires == label.expires
        return self._trie.closest_child(label.parent, label.tokens)[1] == len(label.tokens)

    def add(self, address: Address, label: RecordHeader) -> list[Address]:
        """Returns the records that it makes needless."""
        if self.holds(label):
            return []
        self.remove(address)
        needless = []
        if same := self._trie.by_key.get(label.key):
            needless.append(self._remove(same))
        sibling, shared = self._trie.closest_child(label.parent, label.tokens)
        if sibling and shared in (len(sibling.tokens), len(label.tokens)):
            needless.append(self._remove(sibling))
        number, tokens = next(self._numbers), label.tokens
        chunk = label.chunk(label.owner, np.broadcast_to(number, len(tokens)))
        self._soonest = min(self._soonest, label.expires)
        self.by_address[address] = self._by_number[number] = Entry(address, label, chunk)
        self._trie.add(chunk)
        self._anchors.add(chunk, tokens, 0)
        self._starts[label.position] += 1
        self.tokens += len(tokens)
        return needless

    def remove(self, address: Address) -> bool:
        """Whether it was there."""
        if entry := self.by_address.get(address):
            self._remove(entry.chunk)
        return entry is not None

    def expire(self) -> list[Address]:
        """Removes those whose time is up."""
        if self._soonest > (now := time.time()):
            return []
        chunks = list(self._trie.by_key.values())
        self._soonest = min([math.inf, *(each.expires for each in chunks if each.expires > now)])
        return [self._remove(each) for each in chunks if each.expires <= now]

    def exact(self, namespace: Namespace, tokens: Ints, offset: int, reached: int) -> list[Hit]:
        """Those that carry on an exact prefix of `reached` tokens, in order."""
        hits = []
        for hit in self.along(namespace, tokens, offset):
            if hit.start > reached:
                break
            if hit.end > reached:
                reached = hit.end
                hits.append(hit)
        return hits

    def along(self, namespace: Namespace, tokens: Ints, offset: int) -> Iterator[Hit]:
        """At each place where a record begins, the one that has most of the text from there."""
        root = root_key(namespace, offset)
        keys = Keys(root, tokens)
        for start in sorted(at - offset for at in self._starts if 0 <= at - offset < len(tokens)):
            parent = keys.through(start) if start else root
            chunk, shared = self._trie.closest_child(parent, tokens[start:])
            if chunk and chunk.position == offset + start:
                yield Hit(self._entry(chunk), start, start + shared)

    def addresses(self, keys: Iterable[bytes]) -> list[Address]:
        return [self._entry(each).address for each in map(self._trie.by_key.get, keys) if each]

    def moved(self, namespace: Namespace, tokens: Ints, start: int) -> list[Hit]:
        hits = []
        for match in self._anchors.find(owner_of(namespace), tokens, start):
            found = np.unique(match.slots, return_index=True, return_counts=True)
            for number, at, length in zip(*(each.tolist() for each in found), strict=True):
                first = match.start + at
                hits.append(Hit(self._by_number[number], first, first + length))
        return hits

    def following(self, entry: Entry, most: int) -> list[Entry]:
        """Those that came next in the stored texts; at a fork, the one most often loaded."""
        chunks = [entry.chunk]
        while len(chunks) <= most and (children := self._trie.children(chunks[-1].key)):
            chunks.append(max(children, key=lambda child: (child.uses, child.slots[0])))
        return [self._entry(chunk) for chunk in chunks[1:]]

    def _entry(self, chunk: Chunk) -> Entry:
        return self._by_number[int(chunk.slots[0])]

    def _remove(self, chunk: Chunk) -> Address:
        entry = self._by_number.pop(int(chunk.slots[0]))
        del self.by_address[entry.address]
        self._trie.remove(chunk)
        self._anchors.remove(chunk)
        self._starts[chunk.position] -= 1
        if not self._starts[chunk.position]:
            del self._starts[chunk.position]
        self.tokens -= len(chunk.tokens)
        return entry.address
