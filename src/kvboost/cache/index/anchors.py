"""Finds cached text at any offset of a prompt.

Stored text leaves an anchor, a hash of WINDOW tokens, at every STRIDE-th token. A prompt is hashed
at every token, and each hit grows in both directions for as long as the tokens agree.
"""

from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import MIXER, Ints, common_prefix, window_hashes
from kvboost.cache.index.chunks import COPY, Chunk, Namespace
from kvboost.cache.index.trie import Trie

WINDOW, STRIDE = 12, 8
SHORTEST_MATCH = 24  # anything shorter is not worth a seam
COPIES_TRIED = 2  # of the oldest and of the newest; a bound keeps repetitive text linear
FILTER_BITS, FULL = 23, 255

ChunkRange = tuple[Chunk, int, int]  # a range of a chunk's tokens


@dataclass(frozen=True)
class Match:
    """The prompt's tokens from `start` up to `end` were read in one run, here or elsewhere."""

    start: int
    end: int
    slots: Ints
    origin: int  # the position at which the first of them was read
    chunk_ranges: list[ChunkRange]


def _cells(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return hashes * MIXER >> np.uint64(64 - FILTER_BITS)


class Anchors:
    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        # The offset is that of the window's last token, which may have begun in earlier chunks.
        self._tables: dict[Namespace, dict[int, dict[Chunk, int]]] = {}
        self._hashes: dict[Chunk, set[int]] = {}
        # How many chunks have an anchor in each cell. A large table misses the processor's caches
        # at every lookup, and this spares most of them. A cell that was once full stays so.
        self._filter = np.zeros(1 << FILTER_BITS, np.uint8)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._hashes

    def add(self, chunk: Chunk, movable: Ints, start: int) -> None:
        """`movable` is the whole text, in which the chunk begins at `start`."""
        first = max(0, start - WINDOW + 1)
        around = movable[first : start + len(chunk.tokens)]
        copies = np.append(0, np.cumsum(around == COPY))
        hashes = window_hashes(around, WINDOW).tolist()
        for at in range(-first % STRIDE, len(hashes), STRIDE):
            if copies[at] == copies[at + WINDOW]:
                places = self._tables.setdefault(chunk.namespace, {}).setdefault(hashes[at], {})
                places.setdefault(chunk, first + at + WINDOW - 1 - start)
                self._hashes.setdefault(chunk, set()).add(hashes[at])
        self._count(chunk, 1)

    def remove(self, chunk: Chunk) -> None:
        self._count(chunk, -1)
        for each in self._hashes.pop(chunk, ()):
            table = self._tables[chunk.namespace]
            del table[each][chunk]
            if not table[each]:
                del table[each]
            if not table:
                del self._tables[chunk.namespace]

    def find(self, namespace: Namespace, tokens: Ints, start: int) -> list[Match]:
        """Matches from `start` on, in order and without overlap."""
        table = self._tables.get(namespace, {})
        matches: list[Match] = []
        searched = start
        hashes = window_hashes(tokens[start:], WINDOW)
        likely = np.flatnonzero(self._filter[_cells(hashes)])
        for last, each in zip(
            (likely + start + WINDOW - 1).tolist(), hashes[likely].tolist(), strict=True
        ):
            if last < searched or not (places := table.get(each)):
                continue
            tried = dict(islice(places.items(), COPIES_TRIED))
            tried.update(islice(reversed(places.items()), COPIES_TRIED))
            # A match that covers the one before replaces it, which saves a seam.
            floor = matches[-1].start if matches else start
            grown = [self._grow(*place, tokens, last, floor) for place in tried.items()]
            first, searched, chunk_ranges = max(grown, key=lambda found: found[1] - found[0])
            if matches and first == floor and searched > matches[-1].end:
                matches.pop()
            begin = max(first, matches[-1].end) if matches else first
            if searched - begin >= SHORTEST_MATCH:
                slots = np.concatenate([chunk.slots[low:high] for chunk, low, high in chunk_ranges])
                origin = chunk_ranges[0][0].position + chunk_ranges[0][1] + begin - first
                matches.append(Match(begin, searched, slots[begin - first :], origin, chunk_ranges))
        return matches

    def continuation(self, namespace: Namespace, tokens: Ints, count: int) -> Ints:
        table, end = self._tables.get(namespace, {}), tokens[-(WINDOW + STRIDE - 1) :]
        for last, each in enumerate(window_hashes(end, WINDOW).tolist(), WINDOW - 1):
            for place in islice(reversed(table.get(each, {}).items()), 2 * COPIES_TRIED):
                first, reached, chunk_ranges = self._grow(*place, end, last, 0)
                if reached == len(end) and reached - first >= WINDOW:
                    chunk, _, high = chunk_ranges[-1]
                    children = self._trie.children(chunk.key)[:1]
                    rest = np.concatenate([chunk.tokens[high:], *(x.tokens for x in children)])
                    if len(rest):
                        return rest[:count]
        return tokens[:0]

    def _count(self, chunk: Chunk, change: int) -> None:
        cells = _cells(np.fromiter(self._hashes.get(chunk, ()), np.uint64))
        cells = cells[self._filter[cells] < FULL]
        self._filter[cells] = self._filter[cells].astype(np.int16) + change

    def _grow(
        self, anchored: Chunk, offset: int, tokens: Ints, at: int, floor: int
    ) -> tuple[int, int, list[ChunkRange]]:
        """The longest agreement around `tokens[at]`, which is thought to be at `offset`."""
        chunk_ranges: list[ChunkRange] = []
        chunk: Chunk | None = anchored
        first, high = at, offset
        while chunk:
            agreed = common_prefix(chunk.movable[:high][::-1], tokens[floor:first][::-1])
            chunk_ranges.append((chunk, high - agreed, high))
            first -= agreed
            chunk = self._trie.by_key.get(chunk.parent) if agreed == high else None
            high = len(chunk.tokens) if chunk else 0
        chunk_ranges.reverse()

        chunk, end, low = anchored, at, offset
        while chunk:
            agreed = common_prefix(chunk.movable[low:], tokens[end:])
            chunk_ranges.append((chunk, low, low + agreed))
            end += agreed
            if low + agreed < len(chunk.tokens):
                break
            chunk, _ = self._trie.closest_child(chunk.key, tokens[end:])
            low = 0
        return first, end, chunk_ranges
