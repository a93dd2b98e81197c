"""Finds cached text at any offset of a prompt.

An anchor is a hash of WINDOW tokens, and one is stored for every STRIDE-th cached token. A prompt
is hashed at every token, and each hit is extended in both directions while the tokens are equal.
"""

from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import MIXER, Ints, common_prefix, runs, window_hashes
from kvboost.cache.index.chunks import COPY, Chunk, Namespace
from kvboost.cache.index.trie import Trie

WINDOW, STRIDE = 12, 8
MIN_MATCH_TOKENS = 16  # a shorter match saves less than its seam costs
# An anchor is tried in this many of the oldest chunks that have it, and as many of the newest.
# The bound keeps matching linear on repetitive text.
MAX_CANDIDATES = 2
FILTER_BITS, SATURATED = 23, 255

ChunkRange = tuple[Chunk, int, int]  # a chunk, and the start and end of a range of its tokens


@dataclass(frozen=True)
class Match:
    """The prompt's tokens from `start` to `end`, cached as one run at this or another position."""

    start: int
    end: int
    slots: Ints
    origin: int  # the position at which the first token's KV was computed
    chunk_ranges: list[ChunkRange]

    def part(self, low: int, high: int) -> "Match":
        """Return the tokens from `low` to `high` of this match. Its chunk ranges stay."""
        start, slots = self.start, self.slots[low:high]
        return Match(start + low, start + high, slots, self.origin + low, self.chunk_ranges)


def merge_matches(matches: list[Match]) -> list[Match]:
    """Put matches in order, and cut them so that none overlap. The longest are kept whole."""
    is_free, kept = np.ones(max(match.end for match in matches), np.bool_), []
    for match in sorted(matches, key=lambda match: -len(match.slots)):
        for _, low, count in runs(np.flatnonzero(is_free[match.start : match.end])):
            if count >= MIN_MATCH_TOKENS:
                kept.append(part := match.part(low, low + count))
                is_free[part.start : part.end] = False
    return sorted(kept, key=lambda match: match.start)


def _filter_cells(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return hashes * MIXER >> np.uint64(64 - FILTER_BITS)


class Anchors:
    """A hash table from windows of tokens to the chunks that contain them, for each namespace."""

    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        # For each anchor, the chunks that have it, with the offset of the window's last token.
        # The window may have begun in earlier chunks.
        self._tables: dict[Namespace, dict[int, dict[Chunk, int]]] = {}
        self._hashes: dict[Chunk, set[int]] = {}
        # A counting filter: how many chunks have an anchor in each cell. It avoids most lookups in
        # the tables, which miss the CPU's caches once they are large. A saturated cell stays so.
        self._filter = np.zeros(1 << FILTER_BITS, np.uint8)

    def __contains__(self, chunk: Chunk) -> bool:
        return chunk in self._hashes

    def add(self, chunk: Chunk, movable: Ints, start: int) -> None:
        """Store a chunk's anchors, except for windows that include a moved or repaired copy.

        `movable` is the whole text, in which the chunk begins at `start`.
        """
        first = max(0, start - WINDOW + 1)
        context = movable[first : start + len(chunk.tokens)]
        copies_before = np.append(0, np.cumsum(context == COPY))
        hashes = window_hashes(context, WINDOW).tolist()
        for at in range(-first % STRIDE, len(hashes), STRIDE):
            if copies_before[at] == copies_before[at + WINDOW]:
                occurrences = self._tables.setdefault(chunk.namespace, {}).setdefault(
                    hashes[at], {}
                )
                occurrences.setdefault(chunk, first + at + WINDOW - 1 - start)
                self._hashes.setdefault(chunk, set()).add(hashes[at])
        self._update_filter(chunk, 1)

    def remove(self, chunk: Chunk) -> None:
        self._update_filter(chunk, -1)
        for window_hash in self._hashes.pop(chunk, ()):
            table = self._tables[chunk.namespace]
            del table[window_hash][chunk]
            if not table[window_hash]:
                del table[window_hash]
            if not table:
                del self._tables[chunk.namespace]

    def find(self, namespace: Namespace, tokens: Ints, start: int) -> list[Match]:
        """Return the matches in `tokens` from `start` on, in order and without overlap."""
        if not (table := self._tables.get(namespace)):
            return []
        matches: list[Match] = []
        searched = start
        hashes = window_hashes(tokens[start:], WINDOW)
        likely = np.flatnonzero(self._filter[_filter_cells(hashes)])
        for last, window_hash in zip(
            (likely + start + WINDOW - 1).tolist(), hashes[likely].tolist(), strict=True
        ):
            if last < searched or not (occurrences := table.get(window_hash)):
                continue
            candidates = dict(islice(occurrences.items(), MAX_CANDIDATES))
            candidates.update(islice(reversed(occurrences.items()), MAX_CANDIDATES))
            # A match that covers the one before replaces it, which saves a seam.
            floor = matches[-1].start if matches else start
            extended = [
                self._extend(*occurrence, tokens, last, floor) for occurrence in candidates.items()
            ]
            first, searched, chunk_ranges = max(extended, key=lambda found: found[1] - found[0])
            if matches and first == floor and searched > matches[-1].end:
                matches.pop()
            begin = max(first, matches[-1].end) if matches else first
            if searched - begin >= MIN_MATCH_TOKENS:
                slots = np.concatenate([chunk.slots[low:high] for chunk, low, high in chunk_ranges])
                origin = chunk_ranges[0][0].position + chunk_ranges[0][1] + begin - first
                matches.append(Match(begin, searched, slots[begin - first :], origin, chunk_ranges))
        return matches

    def continuation(self, namespace: Namespace, tokens: Ints, count: int) -> Ints:
        """Return up to `count` tokens that follow the end of `tokens` in some cached text."""
        table, end = self._tables.get(namespace, {}), tokens[-(WINDOW + STRIDE - 1) :]
        for last, window_hash in enumerate(window_hashes(end, WINDOW).tolist(), WINDOW - 1):
            for occurrence in islice(
                reversed(table.get(window_hash, {}).items()), 2 * MAX_CANDIDATES
            ):
                first, reached, chunk_ranges = self._extend(*occurrence, end, last, 0)
                if reached == len(end) and reached - first >= WINDOW:
                    chunk, _, high = chunk_ranges[-1]
                    children = self._trie.children(chunk.key)[:1]
                    rest = np.concatenate(
                        [chunk.tokens[high:], *(child.tokens for child in children)]
                    )
                    if len(rest):
                        return rest[:count]
        return tokens[:0]

    def _update_filter(self, chunk: Chunk, delta: int) -> None:
        cells = _filter_cells(np.fromiter(self._hashes.get(chunk, ()), np.uint64))
        cells = cells[self._filter[cells] < SATURATED]
        self._filter[cells] = self._filter[cells].astype(np.int16) + delta

    def _extend(
        self, anchored: Chunk, offset: int, tokens: Ints, at: int, floor: int
    ) -> tuple[int, int, list[ChunkRange]]:
        """Extend a hit in both directions, across chunks, but not to the left of `floor`.

        The hit aligns `tokens[at]` with the token at `offset` in `anchored`. Returns the start and
        end of the match in `tokens`, and the chunk ranges that hold it.
        """
        chunk_ranges: list[ChunkRange] = []
        chunk: Chunk | None = anchored
        first, high = at, offset
        while chunk:
            matched = common_prefix(chunk.movable[:high][::-1], tokens[floor:first][::-1])
            chunk_ranges.append((chunk, high - matched, high))
            first -= matched
            chunk = self._trie.by_key.get(chunk.parent) if matched == high else None
            high = len(chunk.tokens) if chunk else 0
        chunk_ranges.reverse()

        chunk, end, low = anchored, at, offset
        while chunk:
            matched = common_prefix(chunk.movable[low:], tokens[end:])
            chunk_ranges.append((chunk, low, low + matched))
            end += matched
            if low + matched < len(chunk.tokens):
                break
            chunk, _ = self._trie.closest_child(chunk.key, tokens[end:])
            low = 0
        return first, end, chunk_ranges
