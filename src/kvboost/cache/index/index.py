"""Stores readings as chunks, and finds the prefix of a prompt among them."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.index.anchors import Anchors, ChunkRange, Match
from kvboost.cache.index.chunking import Chunker
from kvboost.cache.index.chunks import COPY, Chunk, ComputedKV, Keys, Lineage, Namespace, root_key
from kvboost.cache.index.eviction import Order
from kvboost.cache.index.lineages import LineageIndex
from kvboost.cache.index.trie import Trie
from kvboost.options import Eviction


@dataclass(frozen=True)
class Prefix:
    """KV that a prompt can use in place. The first `exact` tokens are exact."""

    slots: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    copied: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))
    exact: int = 0
    lineage: Lineage | None = None
    chunks: Sequence[Chunk] = ()

    def __len__(self) -> int:
        return len(self.slots)

    def cut(self, length: int) -> "Prefix":
        exact = min(self.exact, length)
        return Prefix(self.slots[:length], self.copied[:length], exact, self.lineage, self.chunks)


@dataclass
class Change:
    """What an insertion did. Each chunk holds one reference to each of its slots."""

    added: list[Chunk] = field(default_factory=list)
    released: list[Ints] = field(default_factory=list)  # slots that a chunk no longer holds
    path: list[Chunk] = field(default_factory=list)  # all that hold the reading, old and new


class Index:
    """Lookups change nothing; `touch` records that a result was used."""

    def __init__(self, chunker: Chunker, eviction: Eviction = Eviction.LRU) -> None:
        self.chunker, self.eviction = chunker, eviction
        self._trie = Trie()
        self._anchors = Anchors(self._trie)
        self._lineages = LineageIndex()
        self._eviction_queue = Order(eviction)

    def __len__(self) -> int:
        return len(self._trie.by_key)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._trie.by_key.values())

    def __contains__(self, chunk: Chunk) -> bool:
        return self._trie.by_key.get(chunk.key) is chunk

    def exact_prefix(self, namespace: Namespace, tokens: Ints, offset: int = 0) -> Prefix:
        """The longest run of exact KV that `tokens` begin with, to the token."""
        found = self._follow(root_key(namespace, offset), tokens, 0, Prefix())
        return replace(found, exact=len(found))

    def extend_prefix(self, namespace: Namespace, tokens: Ints, exact: Prefix) -> Prefix:
        """`exact`, followed by approximate KV that was made for a prompt which `tokens` extend."""
        for lineage in self._lineages.extended_by(namespace, tokens):
            if lineage.start <= len(exact):
                found = self._follow(lineage.root, tokens, lineage.start, exact)
                if len(found) >= lineage.guide_length and len(found) > len(exact):
                    return replace(found, exact=len(exact), lineage=lineage)
        return exact

    def moved_matches(self, namespace: Namespace, tokens: Ints, start: int) -> list[Match]:
        return self._anchors.find(namespace, tokens, start)

    def continuation(self, namespace: Namespace, tokens: Ints, count: int) -> Ints:
        """Up to `count` tokens with which some cached text goes on after the end of `tokens`."""
        return self._anchors.continuation(namespace, tokens, count)

    def text_around(self, chunk: Chunk) -> Ints | None:
        """The tokens from a prompt's start to a little past `chunk`, if all are cached exactly."""
        chunks = [chunk, *self._trie.children(chunk.key)[:1]][::-1]
        while parent := self._trie.by_key.get(chunks[-1].parent):
            chunks.append(parent)
        if chunks[-1].parent != root_key(chunk.namespace):
            return None
        return np.concatenate([each.tokens for each in reversed(chunks)])

    def insert(self, reading: ComputedKV) -> Change:
        change, tokens = Change(), reading.tokens
        change.path = self._store(reading, None, tokens[: reading.exact], change)
        if reading.exact < len(tokens):
            if reading.lineage is None:
                raise ValueError("approximate KV cannot be stored without its lineage")
            change.path += self._store(reading, reading.lineage, tokens, change)
            self._lineages.add(reading.lineage)
        self.renew(change.path)
        return change

    def adopt(self, chunk: Chunk) -> Change:
        """Take in a chunk from a tier, with or without its parents, unless it is here already."""
        change = Change()
        sibling, shared = self._trie.closest_child(chunk.parent, chunk.tokens)
        if chunk.key in self._trie.by_key or shared == len(chunk.tokens):
            return change
        if sibling and shared == len(sibling.tokens):
            if sibling.pinned:
                return change
            self._discard(sibling, change)
        self._add(chunk, chunk.movable, 0, change)
        return change

    def touch(self, prefix: Sequence[Chunk], moved: Sequence[ChunkRange] = ()) -> None:
        for chunk, low, high in moved:
            chunk.moves += (high - low) / len(chunk.tokens)
        for chunk in prefix:
            chunk.uses += 1
        self._eviction_queue.renew([chunk for chunk, _, _ in moved], chain=False)
        self.renew(prefix)

    def renew(self, path: Sequence[Chunk]) -> None:
        """Mark a text's chunks as recent, without counting a use."""
        self._eviction_queue.renew(path, chain=True)

    def pin(self, chunk: Chunk) -> None:
        if not chunk.pinned:
            self._eviction_queue.remove(chunk)
        chunk.pinned = True

    def victims(self) -> Generator[Chunk, None, None]:
        """In the order of eviction, without the pinned. Close it before any other change."""
        return self._eviction_queue.victims()

    def remove(self, chunk: Chunk) -> None:
        self._trie.remove(chunk)
        self._anchors.remove(chunk)
        if not chunk.pinned:
            self._eviction_queue.remove(chunk)
        if chunk.lineage and not self._trie.children(chunk.lineage.root):
            self._lineages.remove(chunk.lineage)
        # Without its parent a chunk serves only as moved text, and one with no anchor not at all.
        for child in self._trie.children(chunk.key):
            if child not in self._anchors and not child.pinned:
                self._eviction_queue.add(child, spare=True)

    def _store(
        self, reading: ComputedKV, lineage: Lineage | None, tokens: Ints, change: Change
    ) -> list[Chunk]:
        """Walk one chain, adding what it lacks. Returns the chunks that hold `tokens`."""
        at = lineage.start if lineage else 0
        parent = lineage.root if lineage else root_key(reading.namespace, reading.offset)
        keys, path = Keys(parent, tokens, at), []
        movable = np.where(reading.copied, COPY, reading.tokens).astype(np.int32)
        edges = np.flatnonzero(np.diff(reading.copied)) + 1
        while at < len(tokens):
            chunk, shared = self._trie.closest_child(parent, tokens[at:])
            whole = chunk is not None and shared == len(chunk.tokens)
            if chunk and (at + shared == len(tokens) or (whole and not chunk.partial)):
                at += shared
            elif chunk and whole:  # outgrown
                self._discard(chunk, change)
                continue
            elif chunk and not chunk.pinned and (chunk.sealed or self.chunker.splits(shared)):
                chunk = self._split(chunk, shared, keys.through(at + shared), movable[:at], change)
                at += shared
            else:
                end, partial = self.chunker.cut(tokens, at, at + shared)
                # Copies go first, and take no original with them.
                for edge in edges[(at + shared < edges) & (edges < end)][:1].tolist():
                    end, partial = edge, False
                expires = chunk.expires if chunk else math.inf  # of the slots that it shares
                chunk = Chunk(
                    namespace=reading.namespace,
                    parent=parent,
                    key=keys.through(end),
                    lineage=lineage,
                    position=reading.offset + at,
                    partial=partial,
                    tokens=tokens[at:end].astype(np.int32),
                    slots=reading.slots[at:end].astype(np.int32),
                    movable=movable[at:end].copy(),
                    expires=expires,
                )
                if expires < math.inf:
                    chunk.seal()
                self._add(chunk, movable, at, change)
                at = end
            path.append(chunk)
            parent = chunk.key
        return path

    def _split(self, tail: Chunk, at: int, key: bytes, before: Ints, change: Change) -> Chunk:
        """Give a chunk's first tokens to a new parent, and return it. The rest keeps its age."""
        self._trie.remove(tail)
        self._anchors.remove(tail)
        movable = np.append(before, tail.movable)
        own = {name: getattr(tail, name)[:at] for name in ("tokens", "slots", "movable")}
        head = replace(tail, key=key, partial=False, **own)
        tail.tokens, tail.slots, tail.movable = tail.tokens[at:], tail.slots[at:], tail.movable[at:]
        tail.parent, tail.position = key, tail.position + at
        self._add(head, movable, len(before), change)
        change.released.append(head.slots)
        while orphan := self._trie.closest_child(key, tail.tokens)[0]:  # of earlier splits here
            self._discard(orphan, change)
        self._trie.add(tail)
        self._anchors.add(tail, movable, len(before) + at)
        return head

    def _add(self, chunk: Chunk, movable: Ints, start: int, change: Change) -> None:
        if orphan := self._trie.by_key.get(chunk.key):  # ends alike, but was cut otherwise
            self._discard(orphan, change)
        self._trie.add(chunk)
        self._anchors.add(chunk, movable, start)
        is_copy = chunk not in self._anchors and bool((chunk.movable == COPY).any())
        self._eviction_queue.add(chunk, spare=is_copy)
        change.added.append(chunk)

    def _discard(self, chunk: Chunk, change: Change) -> None:
        self.remove(chunk)
        change.released.append(chunk.slots)

    def _follow(self, parent: bytes, tokens: Ints, at: int, known: Prefix) -> Prefix:
        """Extend `known` down the chain that hangs from `parent` and begins at `at`."""
        slots, copied, chunks = [known.slots], [known.copied], list(known.chunks)
        while True:
            chunk, shared = self._trie.closest_child(parent, tokens[at:])
            if not chunk:
                break
            fresh = slice(max(0, len(known) - at), shared)
            slots.append(chunk.slots[fresh])
            copied.append(chunk.movable[fresh] == COPY)
            chunks.append(chunk)
            if shared < len(chunk.tokens):
                break
            parent, at = chunk.key, at + shared
        return Prefix(np.concatenate(slots), np.concatenate(copied), chunks=chunks)
