"""Chunks, the unit of eviction, and the keys that chain them."""

import math
import os
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints

Namespace = bytes
SHARED = b"shared:"  # begins a namespace that every tenant may read. It is part of stored keys
COPY = -1  # stands for a token in `Chunk.movable` whose KV is a moved or repaired copy


def root_key(namespace: Namespace, offset: int = 0) -> bytes:
    """Return the key of the empty prefix, for text that begins at position `offset`."""
    return blake2b(b"%d:%b" % (offset, namespace), digest_size=16, person=b"root").digest()


class PrefixHasher:
    """Computes the keys of a text's prefixes, which do not depend on chunk boundaries."""

    def __init__(self, root: bytes, tokens: Ints, start: int = 0) -> None:
        self._hash = blake2b(root, digest_size=16)
        self._tokens, self._end = tokens, start

    def key_at(self, end: int) -> bytes:
        """Return the key of the prefix that ends at `end`. Calls must come in ascending order."""
        self._hash.update(self._tokens[self._end : end].astype("<i4").tobytes())
        self._end = end
        return self._hash.digest()


@dataclass(frozen=True)
class Lineage:
    """The approximate KV that descends from one repair, from position `start` on.

    The same tokens have different KV when they are repaired for another question. So each lineage
    has its own chain of chunks, under a random `root` that no exact lookup can reach. Only a prompt
    that begins with the whole prompt of the repair, which `prompt_length` and `prompt_key`
    identify, may continue it.
    """

    start: int
    prompt_length: int
    prompt_key: bytes
    root: bytes = field(default_factory=lambda: os.urandom(16))

    @classmethod
    def of(cls, namespace: Namespace, prompt: Ints, start: int) -> "Lineage":
        """Start a lineage for a repair of `prompt`, whose KV is approximate from `start` on."""
        return cls(
            start, len(prompt), PrefixHasher(root_key(namespace), prompt).key_at(len(prompt))
        )


@dataclass(frozen=True)
class ComputedKV:
    """A sequence's tokens and the slots of their KV, ready to be inserted into the index.

    The KV of the first `num_exact` tokens is exact. The rest belongs to `lineage`.
    """

    namespace: Namespace
    tokens: Ints
    slots: Ints
    num_exact: int
    copied: NDArray[np.bool_]  # for each token, whether its KV is a moved or repaired copy
    lineage: Lineage | None = None
    offset: int = 0  # the position of the first token


@dataclass(eq=False, slots=True)
class Chunk:
    """A run of cached tokens with their slots. It is the unit of eviction and of storage."""

    namespace: Namespace
    parent: bytes  # the key of the text before the chunk
    key: bytes  # the key of the text up to the chunk's end
    lineage: Lineage | None  # None if the KV is exact
    position: int  # of the first token
    partial: bool  # the text ended before the chunk was full, so a longer text will replace it
    tokens: Ints
    slots: Ints
    movable: Ints  # `tokens`, with COPY for those that may not be moved again
    sealed: bool = False  # its slots never join a newer chunk: it is split where texts diverge
    pinned: bool = False
    expires: float = math.inf  # in seconds since 1970
    kept_until: float = 0  # until this time, the chunk is evicted last
    uses: int = 0  # hits as a prefix
    moves: float = 0  # hits as moved text, each weighted by the share of its tokens that moved
    key_norm: float = 0  # measured only under the `importance` eviction policy

    def seal(self) -> None:
        self.sealed, self.partial = True, False
