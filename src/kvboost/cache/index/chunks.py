"""Chunks, the unit of eviction, and the keys that chain them."""

import math
import os
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints

Namespace = bytes
COPY = -1  # stands for a token in `Chunk.movable` whose KV is a moved or repaired copy


def root_key(namespace: Namespace, offset: int = 0) -> bytes:
    return blake2b(b"%d:%b" % (offset, namespace), digest_size=16, person=b"root").digest()


class Keys:
    """The keys of a text's prefixes. They do not depend on where it is cut into chunks."""

    def __init__(self, root: bytes, tokens: Ints, start: int = 0) -> None:
        self._hash = blake2b(root, digest_size=16)
        self._tokens, self._end = tokens, start

    def through(self, end: int) -> bytes:
        """Ends must be asked for in ascending order."""
        self._hash.update(self._tokens[self._end : end].astype("<i4").tobytes())
        self._end = end
        return self._hash.digest()


@dataclass(frozen=True)
class Lineage:
    """The approximate KV that grew from one repair, from the position `start` on.

    The same tokens repaired for another question have other KV, so each lineage has a chain of
    its own, which no exact lookup can reach. Only a prompt that begins with the whole prompt that
    guided the repair may continue it.
    """

    start: int
    guide_length: int
    guide_key: bytes
    root: bytes = field(default_factory=lambda: os.urandom(16))

    @classmethod
    def of(cls, namespace: Namespace, guide: Ints, start: int) -> "Lineage":
        return cls(start, len(guide), Keys(root_key(namespace), guide).through(len(guide)))


@dataclass(frozen=True)
class ComputedKV:
    """Tokens whose KV stands in `slots`. The first `exact` are exact; `lineage` has the rest."""

    namespace: Namespace
    tokens: Ints
    slots: Ints
    exact: int
    copied: NDArray[np.bool_]
    lineage: Lineage | None = None
    offset: int = 0  # the position of the first token


@dataclass(eq=False, slots=True)
class Chunk:
    namespace: Namespace
    parent: bytes  # the key of all that precedes it
    key: bytes  # the same, with its own tokens
    lineage: Lineage | None  # None if it is exact
    position: int
    partial: bool  # its text ended first, so a longer reading will replace it
    tokens: Ints
    slots: Ints
    movable: Ints  # `tokens`, with COPY for those that may not be moved again
    sealed: bool = False  # no other chunk may take in its slots: where a text parts, it is split
    pinned: bool = False
    expires: float = math.inf  # in seconds since 1970
    kept_until: float = 0  # it is evicted last until then
    uses: int = 0  # as a prefix
    moves: float = 0  # uses as moved text, each by the share of its tokens that moved
    key_norm: float = 0  # measured only for the policy that goes by it

    def seal(self) -> None:
        self.sealed, self.partial = True, False
