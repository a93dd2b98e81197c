"""Stores readings as chunks, and finds the prefix of a prompt among them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.index.chunks import COPY, Chunk, Lineage, Namespace, Reading, chain, root_key
from kvboost.index.eviction import LeastRecentlyUsed
from kvboost.index.moved import Anchors, Match
from kvboost.index.trie import Trie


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


class Index:
    """Lookups change nothing; `touch` records that a result was used."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._trie = Trie()
        self._anchors = Anchors(self._trie, chunk_size)
        self._order = LeastRecentlyUsed()
        # Chunks in which a lineage's guiding prompt ends, by the exact key of what precedes them.
        self._guides: dict[bytes, dict[Chunk, Lineage]] = {}
        self._guide_keys: dict[Chunk, bytes] = {}

    def __len__(self) -> int:
        return len(self._trie.by_key)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._trie.by_key.values())

    def exact_prefix(self, namespace: Namespace, tokens: Ints, offset: int = 0) -> Prefix:
        """The longest run of exact KV that `tokens` begin with, to the token."""
        found = self._follow(root_key(namespace, offset), tokens, Prefix())
        return Prefix(found.slots, found.copied, len(found), None, found.chunks)

    def continued(self, namespace: Namespace, tokens: Ints, exact: Prefix) -> Prefix:
        """`exact`, followed by approximate KV that was made for a prompt which `tokens` extend."""
        parents = chain(root_key(namespace), tokens, self.chunk_size)
        for number in reversed(range(len(exact) // self.chunk_size, len(parents) - 1)):
            for chunk, lineage in reversed(self._guides.get(parents[number], {}).items()):
                shared = lineage.guide_length - chunk.position
                if np.array_equal(chunk.tokens[:shared], tokens[chunk.position :][:shared]):
                    found = self._follow(lineage.root, tokens, exact)
                    if len(found) >= lineage.guide_length:
                        return Prefix(found.slots, found.copied, len(exact), lineage, found.chunks)
        return exact

    def moved(self, namespace: Namespace, tokens: Ints, start: int) -> list[Match]:
        return self._anchors.find(namespace, tokens, start)

    def insert(self, reading: Reading) -> tuple[list[Chunk], list[Chunk]]:
        """Returns the chunks added, and the partial ones that they outgrew and replaced."""
        size, tokens = self.chunk_size, reading.tokens
        movable = np.where(reading.copied, COPY, tokens).astype(np.int32)
        exact_root = root_key(reading.namespace, reading.offset)
        parts: list[tuple[Lineage | None, int, int]] = [(None, 0, reading.exact)]
        if reading.exact < len(tokens):
            if reading.lineage is None:
                raise ValueError("approximate KV cannot be stored without its lineage")
            parts.append((reading.lineage, reading.exact // size * size, len(tokens)))

        added, replaced, used = [], [], []
        for lineage, begin, end in parts:
            keys = chain(lineage.root if lineage else exact_root, tokens[:end], size)
            for start in range(begin, end, size):
                own = slice(start, min(start + size, end))
                parent, key = keys[start // size], keys[start // size + 1]
                closest, shared = self._trie.closest_child(parent, tokens[own])
                if closest and shared == own.stop - start:
                    used.append(closest)
                    continue
                if closest and shared == len(closest.tokens):
                    self.remove(closest)
                    replaced.append(closest)
                arrays = (each[own].astype(np.int32) for each in (tokens, reading.slots, movable))
                chunk = Chunk(
                    reading.namespace, parent, key, lineage, reading.offset + start, *arrays
                )
                self._add(chunk, movable, start)
                if lineage and start < lineage.guide_length <= own.stop:
                    guide = self._guide_keys[chunk] = chain(exact_root, tokens[:start], size)[-1]
                    self._guides.setdefault(guide, {})[chunk] = lineage
                added.append(chunk)
                used.append(chunk)
        self.touch(used)
        return added, replaced

    def touch(self, chunks: Sequence[Chunk]) -> None:
        self._order.touch(chunks)

    def victim(self) -> Chunk:
        return self._order.victim()

    def remove(self, chunk: Chunk) -> None:
        self._trie.remove(chunk)
        self._anchors.remove(chunk)
        self._order.remove(chunk)
        if guide := self._guide_keys.pop(chunk, None):
            del self._guides[guide][chunk]
            if not self._guides[guide]:
                del self._guides[guide]

    def _add(self, chunk: Chunk, movable: Ints, start: int) -> None:
        self._trie.add(chunk)
        self._anchors.add(chunk, movable, start)
        is_copy = chunk not in self._anchors and bool((chunk.movable == COPY).any())
        self._order.add(chunk, is_copy=is_copy)

    def _follow(self, root: bytes, tokens: Ints, known: Prefix) -> Prefix:
        """Extend `known` down the chain that begins at `root`."""
        size = self.chunk_size
        parents = chain(root, tokens, size)
        slots, copied, chunks = [known.slots], [known.copied], list(known.chunks)
        for start in range(len(known) // size * size, len(tokens), size):
            chunk, shared = self._trie.closest_child(parents[start // size], tokens[start:][:size])
            if chunk:
                fresh = slice(max(0, len(known) - start), shared)
                slots.append(chunk.slots[fresh])
                copied.append(chunk.movable[fresh] == COPY)
                chunks.append(chunk)
            if shared < size:
                break
        return Prefix(np.concatenate(slots), np.concatenate(copied), chunks=chunks)
