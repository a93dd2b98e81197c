"""Chunks by what precedes them."""

from bisect import bisect_left, insort

import numpy as np

from kvboost.arrays import Ints, common_prefix
from kvboost.cache.index.chunks import Chunk


class Trie:
    """Links go by key, so a chunk outlives its parent and is reached again if the parent returns.

    Siblings are sorted, and none is a prefix of another: the one that shares most with any tokens
    stands next to where those tokens would.
    """

    def __init__(self) -> None:
        self.by_key: dict[bytes, Chunk] = {}
        self._children: dict[bytes, list[Chunk]] = {}

    def children(self, parent: bytes) -> list[Chunk]:
        return self._children.get(parent, [])

    def closest_child(self, parent: bytes, tokens: Ints) -> tuple[Chunk | None, int]:
        """The child that shares most leading tokens with `tokens`, and how many."""
        siblings = self.children(parent)
        at = bisect_left(siblings, tokens.astype(np.int32).tobytes(), key=_order)
        closest, most = None, 0
        for chunk in siblings[max(0, at - 1) : at + 1]:
            if (shared := common_prefix(chunk.tokens, tokens)) > most:
                closest, most = chunk, shared
        return closest, most

    def add(self, chunk: Chunk) -> None:
        self.by_key[chunk.key] = chunk
        insort(self._children.setdefault(chunk.parent, []), chunk, key=_order)

    def remove(self, chunk: Chunk) -> None:
        del self.by_key[chunk.key]
        siblings = self._children[chunk.parent]
        del siblings[bisect_left(siblings, _order(chunk), key=_order)]
        if not siblings:
            del self._children[chunk.parent]


def _order(chunk: Chunk) -> bytes:
    return chunk.tokens.tobytes()
