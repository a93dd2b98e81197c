"""One chunk as bytes, the same in every tier. docs/storage.md describes the format."""

import math
import struct
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from xxhash import xxh3_128_digest as checksum

from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, Namespace

FORMAT = 1
MAGIC = b"KVBOOST" + bytes([FORMAT])
# Magic; space, owner, parent, key and the KV's checksum; its size; expiry; position; tokens.
FIXED = struct.Struct("<8s16s16s16s16s16sQdII")
CHECKSUM, MOST_TOKENS, FURTHEST = 16, 1 << 22, 1 << 30

Bytes = bytes | memoryview


class Damaged(Exception):
    """The bytes are not a whole record."""


@dataclass(frozen=True, eq=False)
class RecordHeader:
    """All that is known of a stored chunk without loading its KV."""

    space: bytes  # a hash of the model, its arithmetic and the KV's format
    owner: bytes  # a hash of the namespace
    parent: bytes
    key: bytes
    expires: float  # in seconds since 1970, or infinity
    position: int
    tokens: Ints

    @classmethod
    def of(cls, chunk: Chunk, space: bytes) -> "RecordHeader":
        return cls(
            space=space,
            owner=owner_of(chunk.namespace),
            parent=chunk.parent,
            key=chunk.key,
            expires=chunk.expires,
            position=chunk.position,
            tokens=chunk.tokens,
        )

    def chunk(self, namespace: Namespace, slots: Ints) -> Chunk:
        """The reverse. A record holds no copies, so all its tokens may be moved."""
        return Chunk(
            namespace=namespace,
            parent=self.parent,
            key=self.key,
            lineage=None,
            position=self.position,
            partial=False,
            tokens=self.tokens,
            slots=slots,
            movable=self.tokens,
            expires=self.expires,
        )

    @property
    def name(self) -> str:
        return f"{self.space.hex()}-{self.key.hex()}"

    def is_of_the_same(self, other: "RecordHeader") -> bool:
        def place(label: RecordHeader) -> object:
            return label.space, label.owner, label.parent, label.key, label.position

        return place(self) == place(other) and np.array_equal(self.tokens, other.tokens)


def owner_of(namespace: Namespace) -> bytes:
    return blake2b(namespace, digest_size=16, person=b"owner").digest()


def write_record(label: RecordHeader, kv: bytes) -> bytes:
    keys = label.space, label.owner, label.parent, label.key, checksum(kv)
    head = FIXED.pack(MAGIC, *keys, len(kv), label.expires, label.position, len(label.tokens))
    head += label.tokens.astype("<i4").tobytes()
    return b"".join([head, checksum(head), kv])


def head_size(start: Bytes) -> int:
    """How many bytes `read_label` needs, judging by a record's first ones."""
    count = FIXED.unpack_from(start)[-1] if len(start) >= FIXED.size else 0
    return FIXED.size + 4 * min(int(count), MOST_TOKENS) + CHECKSUM


def record_size(head: Bytes) -> int:
    """`head` has passed `read_label`."""
    return head_size(head) + int(FIXED.unpack_from(head)[6])


def read_label(head: Bytes) -> RecordHeader:
    size = head_size(head)
    if len(head) < size or checksum(head[: size - CHECKSUM]) != head[size - CHECKSUM : size]:
        raise Damaged
    magic, space, owner, parent, key, _, _, expires, position, count = FIXED.unpack_from(head)
    sound = 0 < count <= MOST_TOKENS and position < FURTHEST and parent != key
    if magic != MAGIC or not sound or math.isnan(expires):
        raise Damaged
    tokens = np.frombuffer(head, "<i4", count, FIXED.size).astype(np.int32)
    return RecordHeader(space, owner, parent, key, expires, position, tokens)


def read_record(record: Bytes) -> tuple[RecordHeader, memoryview]:
    label, kv = read_label(record), memoryview(record)[head_size(record) :]
    if len(record) != record_size(record) or checksum(kv) != FIXED.unpack_from(record)[5]:
        raise Damaged
    return label, kv
