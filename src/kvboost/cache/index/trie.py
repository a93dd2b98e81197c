"""The prefix tree of chunks."""

from bisect import bisect_left, insort

import numpy as np

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index.chunks import Chunk


class Trie:
    """A prefix tree whose nodes are chunks.

    Chunks are linked by key, so a chunk outlives its parent and is reachable again if the parent
    returns. Siblings are sorted, and none is a prefix of another, so a binary search for any tokens
    ends next to the sibling that shares the most with them.
    """

    def __init__(self) -> None:
        self.by_key: dict[bytes, Chunk] = {}
        self._children: dict[bytes, list[Chunk]] = {}

    def children(self, parent: bytes) -> list[Chunk]:
        return self._children.get(parent, [])

    def closest_child(self, parent: bytes, tokens: Ints) -> tuple[Chunk | None, int]:
        """Return the child that shares the most leading tokens with `tokens`, and their number."""
        siblings = self.children(parent)
        if len(siblings) > 1:
            at = bisect_left(siblings, tokens.astype(np.int32).tobytes(), key=_sort_key)
            siblings = siblings[max(0, at - 1) : at + 1]
        closest, most_shared = None, 0
        for chunk in siblings:
            if (shared := common_prefix(chunk.tokens, tokens)) > most_shared:
                closest, most_shared = chunk, shared
        return closest, most_shared

    def add(self, chunk: Chunk) -> None:
        self.by_key[chunk.key] = chunk
        insort(self._children.setdefault(chunk.parent, []), chunk, key=_sort_key)

    def remove(self, chunk: Chunk) -> None:
        del self.by_key[chunk.key]
        siblings = self._children[chunk.parent]
        del siblings[bisect_left(siblings, _sort_key(chunk), key=_sort_key)]
        if not siblings:
            del self._children[chunk.parent]


def _sort_key(chunk: Chunk) -> bytes:
    return chunk.tokens.tobytes()
