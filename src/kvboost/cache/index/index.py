"""The index, which stores computed KV as chunks and finds a prompt's tokens among them."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.index.anchors import Anchors, ChunkRange, Match
from kvboost.cache.index.chunking import Chunker
from kvboost.cache.index.chunks import (
    COPY,
    Chunk,
    ComputedKV,
    Lineage,
    Namespace,
    PrefixHasher,
    root_key,
)
from kvboost.cache.index.eviction import EvictionQueue
from kvboost.cache.index.lineages import LineageIndex
from kvboost.cache.index.trie import Trie
from kvboost.options import Eviction


@dataclass(frozen=True)
class Prefix:
    """Cached KV that a prompt can use in place. That of the first `num_exact` tokens is exact."""

    slots: Ints = field(default_factory=lambda: np.empty(0, np.int32))
    copied: NDArray[np.bool_] = field(default_factory=lambda: np.empty(0, np.bool_))
    num_exact: int = 0
    lineage: Lineage | None = None
    chunks: Sequence[Chunk] = ()

    def __len__(self) -> int:
        return len(self.slots)

    def cut(self, length: int) -> "Prefix":
        exact = min(self.num_exact, length)
        return Prefix(self.slots[:length], self.copied[:length], exact, self.lineage, self.chunks)


@dataclass
class Change:
    """The result of an insertion, from which the cache manager updates the reference counts.

    Each chunk holds one reference to each of its slots.
    """

    added: list[Chunk] = field(default_factory=list)
    released: list[Ints] = field(default_factory=list)  # slots that a chunk no longer holds
    path: list[Chunk] = field(default_factory=list)  # the text's chunks, both old and new


class Index:
    """All cached chunks, searchable by prefix and by content, with their eviction order.

    Lookups change nothing. `record_hit` records that a result was used.
    """

    def __init__(self, chunker: Chunker, eviction: Eviction = Eviction.LRU) -> None:
        self.chunker, self.eviction = chunker, eviction
        self._trie = Trie()
        self._anchors = Anchors(self._trie)
        self._lineages = LineageIndex()
        self._eviction_queue = EvictionQueue(eviction)

    def __len__(self) -> int:
        return len(self._trie.by_key)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._trie.by_key.values())

    def __contains__(self, chunk: Chunk) -> bool:
        return self._trie.by_key.get(chunk.key) is chunk

    def exact_prefix(self, namespace: Namespace, tokens: Ints, offset: int = 0) -> Prefix:
        """Return the longest prefix of `tokens` that has exact KV, matched to the token."""
        found = self._follow(root_key(namespace, offset), tokens, 0, Prefix())
        return replace(found, num_exact=len(found))

    def extend_prefix(self, namespace: Namespace, tokens: Ints, exact: Prefix) -> Prefix:
        """Extend `exact` with the approximate KV of a repaired prompt that `tokens` begin with.

        Returns `exact` itself if no such KV is cached up to the end of that prompt.
        """
        for lineage in self._lineages.extended_by(namespace, tokens):
            if lineage.start <= len(exact):
                found = self._follow(lineage.root, tokens, lineage.start, exact)
                if len(found) >= lineage.prompt_length and len(found) > len(exact):
                    return replace(found, num_exact=len(exact), lineage=lineage)
        return exact

    def moved_matches(self, namespace: Namespace, tokens: Ints, start: int) -> list[Match]:
        """Find cached text at any offset of `tokens`, from `start` on."""
        return self._anchors.find(namespace, tokens, start)

    def continuation(self, namespace: Namespace, tokens: Ints, count: int) -> Ints:
        """Return up to `count` tokens that follow the end of `tokens` in some cached text."""
        return self._anchors.continuation(namespace, tokens, count)

    def has_children(self, chunk: Chunk) -> bool:
        return bool(self._trie.children(chunk.key))

    def text_around(self, chunk: Chunk) -> Ints | None:
        """Return the text from its first token to the end of `chunk` and of one child, if any.

        Returns None unless all of that text is cached as an exact prefix.
        """
        chunks = [chunk, *self._trie.children(chunk.key)[:1]][::-1]
        while parent := self._trie.by_key.get(chunks[-1].parent):
            chunks.append(parent)
        if chunks[-1].parent != root_key(chunk.namespace):
            return None
        return np.concatenate([part.tokens for part in reversed(chunks)])

    def insert(self, kv: ComputedKV) -> Change:
        """Add the chunks of `kv` that are missing, and mark all of its chunks as recently used."""
        change, tokens = Change(), kv.tokens
        change.path = self._insert_chain(kv, None, tokens[: kv.num_exact], change)
        if kv.num_exact < len(tokens):
            if kv.lineage is None:
                raise ValueError("approximate KV cannot be stored without its lineage")
            change.path += self._insert_chain(kv, kv.lineage, tokens, change)
            self._lineages.add(kv.lineage)
        self.refresh_priority(change.path)
        return change

    def insert_loaded(self, chunk: Chunk) -> Change:
        """Add a chunk loaded from a tier, unless it is already cached. It needs no parent."""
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

    def record_hit(self, prefix: Sequence[Chunk], moved: Sequence[ChunkRange] = ()) -> None:
        """Count a hit on the chunks of a prefix, and on the chunk ranges that were moved."""
        for chunk, low, high in moved:
            chunk.moves += (high - low) / len(chunk.tokens)
        for chunk in prefix:
            chunk.uses += 1
        self._eviction_queue.renew([chunk for chunk, _, _ in moved], chain=False)
        self.refresh_priority(prefix)

    def refresh_priority(self, path: Sequence[Chunk]) -> None:
        """Mark a text's chunks as recently used, without counting a hit."""
        self._eviction_queue.renew(path, chain=True)

    def make_expendable(self, chunks: Sequence[Chunk]) -> None:
        """Have those of a text's chunks that have had no hit evicted before all others."""
        self._eviction_queue.put_first([x for x in chunks if not x.uses and not x.moves])

    def expendable(self) -> list[Chunk]:
        """Return the chunks that are evicted before all others, such as copies."""
        return self._eviction_queue.first_victims()

    def pin(self, chunk: Chunk) -> None:
        if not chunk.pinned:
            self._eviction_queue.remove(chunk)
        chunk.pinned = True

    def victims(self) -> Generator[Chunk, None, None]:
        """Yield the unpinned chunks in eviction order.

        The caller may remove chunks meanwhile, but must close the generator before any other
        change.
        """
        return self._eviction_queue.victims()

    def remove(self, chunk: Chunk) -> None:
        self._trie.remove(chunk)
        self._anchors.remove(chunk)
        if not chunk.pinned:
            self._eviction_queue.remove(chunk)
        if chunk.lineage and not self._trie.children(chunk.lineage.root):
            self._lineages.remove(chunk.lineage)
        # An orphan is usable only as moved text, so one without an anchor is useless.
        for child in self._trie.children(chunk.key):
            if child not in self._anchors and not child.pinned:
                self._eviction_queue.add(child, evict_first=True)

    def _insert_chain(
        self, kv: ComputedKV, lineage: Lineage | None, tokens: Ints, change: Change
    ) -> list[Chunk]:
        """Walk the exact chain or a lineage's, add what it lacks, and return the text's chunks."""
        at = lineage.start if lineage else 0
        parent = lineage.root if lineage else root_key(kv.namespace, kv.offset)
        keys, path = PrefixHasher(parent, tokens, at), []
        movable = np.where(kv.copied, COPY, kv.tokens).astype(np.int32)
        copy_boundaries = np.flatnonzero(np.diff(kv.copied)) + 1
        while at < len(tokens):
            chunk, shared = self._trie.closest_child(parent, tokens[at:])
            fully_matched = chunk is not None and shared == len(chunk.tokens)
            if chunk and (at + shared == len(tokens) or (fully_matched and not chunk.partial)):
                at += shared
            elif chunk and fully_matched:  # a partial chunk, which the longer text supersedes
                self._discard(chunk, change)
                continue
            elif chunk and not chunk.pinned and (chunk.sealed or self.chunker.splits(shared)):
                chunk = self._split(chunk, shared, keys.key_at(at + shared), movable[:at], change)
                at += shared
            else:
                end, partial = self.chunker.cut(tokens, at, at + shared)
                # End the chunk where copies begin or end, so that evicting them spares originals.
                for boundary in copy_boundaries[
                    (at + shared < copy_boundaries) & (copy_boundaries < end)
                ][:1].tolist():
                    end, partial = boundary, False
                # The new chunk shares slots with its sibling, so it must expire with it.
                expires = chunk.expires if chunk else math.inf
                chunk = Chunk(
                    namespace=kv.namespace,
                    parent=parent,
                    key=keys.key_at(end),
                    lineage=lineage,
                    position=kv.offset + at,
                    partial=partial,
                    tokens=tokens[at:end].astype(np.int32),
                    slots=kv.slots[at:end].astype(np.int32),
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
        """Move a chunk's first `at` tokens into a new parent, and return that parent.

        The rest of the chunk keeps its eviction priority. `before` is the text that precedes it.
        """
        self._trie.remove(tail)
        self._anchors.remove(tail)
        movable = np.append(before, tail.movable)
        head_fields = {name: getattr(tail, name)[:at] for name in ("tokens", "slots", "movable")}
        head = replace(tail, key=key, partial=False, **head_fields)
        tail.tokens, tail.slots, tail.movable = tail.tokens[at:], tail.slots[at:], tail.movable[at:]
        tail.parent, tail.position = key, tail.position + at
        self._add(head, movable, len(before), change)
        change.released.append(head.slots)
        while orphan := self._trie.closest_child(key, tail.tokens)[0]:  # left by earlier splits
            self._discard(orphan, change)
        self._trie.add(tail)
        self._anchors.add(tail, movable, len(before) + at)
        return head

    def _add(self, chunk: Chunk, movable: Ints, start: int, change: Change) -> None:
        if orphan := self._trie.by_key.get(chunk.key):  # same end, but a different start
            self._discard(orphan, change)
        self._trie.add(chunk)
        self._anchors.add(chunk, movable, start)
        is_copy = chunk not in self._anchors and bool((chunk.movable == COPY).any())
        self._eviction_queue.add(chunk, evict_first=is_copy)
        change.added.append(chunk)

    def _discard(self, chunk: Chunk, change: Change) -> None:
        self.remove(chunk)
        change.released.append(chunk.slots)

    def _follow(self, parent: bytes, tokens: Ints, at: int, known: Prefix) -> Prefix:
        """Extend `known` along the chain of chunks under `parent`, which begins at token `at`."""
        slots, copied, chunks = [known.slots], [known.copied], list(known.chunks)
        while True:
            chunk, shared = self._trie.closest_child(parent, tokens[at:])
            if not chunk:
                break
            unseen = slice(max(0, len(known) - at), shared)
            slots.append(chunk.slots[unseen])
            copied.append(chunk.movable[unseen] == COPY)
            chunks.append(chunk)
            if shared < len(chunk.tokens):
                break
            parent, at = chunk.key, at + shared
        return Prefix(np.concatenate(slots), np.concatenate(copied), chunks=chunks)
