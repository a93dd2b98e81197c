"""Chunks, the unit of eviction, and the keys that chain them."""

import os
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints

Namespace = bytes
COPY = -1  # stands for a token in `Chunk.movable` whose KV is a moved or repaired copy


@dataclass(frozen=True)
class Lineage:
    """The approximate KV that grew from one repair.

    The same tokens repaired for another question have other KV, so each lineage has a chain of
    its own, which no exact lookup can reach. Only a prompt that begins with the whole prompt that
    guided the repair may continue it.
    """

    guide_length: int
    root: bytes = field(default_factory=lambda: os.urandom(16))


@dataclass(frozen=True)
class Reading:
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
    tokens: Ints
    slots: Ints
    movable: Ints  # `tokens`, with COPY for those that may not be moved again


def root_key(namespace: Namespace, offset: int = 0) -> bytes:
    return blake2b(b"%d:%b" % (offset, namespace), digest_size=16, person=b"root").digest()


def chain(root: bytes, tokens: Ints, chunk_size: int) -> list[bytes]:
    """Item `i` is the parent of chunk `i`, and so the key of the one before."""
    keys = [root]
    for start in range(0, len(tokens), chunk_size):
        content = tokens[start : start + chunk_size].astype("<i4").tobytes()
        keys.append(blake2b(keys[-1] + content, digest_size=16).digest())
    return keys
