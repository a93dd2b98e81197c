"""The record formats, which store a chunk or a snapshot in any tier. See docs/storage.md."""

import math
import struct
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from xxhash import xxh3_128_digest as checksum

from kvboost.arrays import Ints
from kvboost.cache.index import Chunk, Namespace, PrefixHasher, root_key

FORMAT = 1
MAGIC = b"KVBOOST" + bytes([FORMAT])
SNAPSHOT_MAGIC = b"KVBSNAP" + bytes([1])  # the same header, and then recurrent state in place of KV
# The fields are the magic, model fingerprint, namespace hash, parent key, key, KV checksum,
# KV size, expiry, position and token count. The token ids and the header's checksum follow.
FIXED_FIELDS = struct.Struct("<8s16s16s16s16s16sQdII")
CHECKSUM_BYTES, MAX_TOKENS, MAX_POSITION = 16, 1 << 22, 1 << 30

Bytes = bytes | memoryview


class DamagedRecordError(Exception):
    """The bytes are not a complete and intact record."""


@dataclass(frozen=True, eq=False)
class RecordHeader:
    """Everything that is known about a stored chunk without loading its KV.

    In a snapshot's header, `parent` is the key of the text that the state has seen, and `tokens` is
    the last token of that text.
    """

    fingerprint: bytes  # a hash of the model, its arithmetic and the KV's format
    namespace_hash: bytes
    parent: bytes
    key: bytes
    expires: float  # in seconds since 1970, or infinity
    position: int
    tokens: Ints
    is_snapshot: bool = False

    @classmethod
    def of_snapshot(
        cls, namespace: Namespace, text: Ints, offset: int, expires: float, fingerprint: bytes
    ) -> "RecordHeader":
        text_key = PrefixHasher(root_key(namespace, offset), text).key_at(len(text))
        return cls(
            fingerprint=fingerprint,
            namespace_hash=hash_namespace(namespace),
            parent=text_key,
            key=blake2b(text_key, digest_size=16, person=b"snapshot").digest(),
            expires=expires,
            position=offset + len(text) - 1,
            tokens=text[-1:].copy(),
            is_snapshot=True,
        )

    @classmethod
    def of(cls, chunk: Chunk, fingerprint: bytes) -> "RecordHeader":
        return cls(
            fingerprint=fingerprint,
            namespace_hash=hash_namespace(chunk.namespace),
            parent=chunk.parent,
            key=chunk.key,
            expires=chunk.expires,
            position=chunk.position,
            tokens=chunk.tokens,
        )

    def chunk(self, namespace: Namespace, slots: Ints) -> Chunk:
        """Build the chunk for this record. Records hold no copies, so every token is movable."""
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
        return f"{self.fingerprint.hex()}-{self.key.hex()}"

    def is_same_chunk(self, other: "RecordHeader") -> bool:
        """Return whether two headers are equal in everything but their expiry."""

        def identity(header: RecordHeader) -> object:
            return (
                header.fingerprint,
                header.namespace_hash,
                header.parent,
                header.key,
                header.position,
                header.is_snapshot,
            )

        return identity(self) == identity(other) and np.array_equal(self.tokens, other.tokens)


def hash_namespace(namespace: Namespace) -> bytes:
    # The personalization b"owner" is part of the stored format, so it must not change.
    return blake2b(namespace, digest_size=16, person=b"owner").digest()


def write_record(header: RecordHeader, kv: bytes) -> bytes:
    """Return the bytes of a record, given its header and its encoded KV."""
    keys = header.fingerprint, header.namespace_hash, header.parent, header.key, checksum(kv)
    magic = SNAPSHOT_MAGIC if header.is_snapshot else MAGIC
    header_bytes = FIXED_FIELDS.pack(
        magic, *keys, len(kv), header.expires, header.position, len(header.tokens)
    )
    header_bytes += header.tokens.astype("<i4").tobytes()
    return b"".join([header_bytes, checksum(header_bytes), kv])


def header_size(start: Bytes) -> int:
    """Return how many bytes `read_header` needs, given the first bytes of a record."""
    count = FIXED_FIELDS.unpack_from(start)[-1] if len(start) >= FIXED_FIELDS.size else 0
    return FIXED_FIELDS.size + 4 * min(int(count), MAX_TOKENS) + CHECKSUM_BYTES


def record_size(header_bytes: Bytes) -> int:
    """Return the size of the whole record, given bytes that `read_header` has accepted."""
    return header_size(header_bytes) + int(FIXED_FIELDS.unpack_from(header_bytes)[6])


def read_header(header_bytes: Bytes) -> RecordHeader:
    """Parse and check a record's header, or raise `DamagedRecordError`."""
    size = header_size(header_bytes)
    if (
        len(header_bytes) < size
        or checksum(header_bytes[: size - CHECKSUM_BYTES])
        != header_bytes[size - CHECKSUM_BYTES : size]
    ):
        raise DamagedRecordError
    magic, fingerprint, namespace_hash, parent, key, _, _, expires, position, count = (
        FIXED_FIELDS.unpack_from(header_bytes)
    )
    in_range = 0 < count <= MAX_TOKENS and position < MAX_POSITION and parent != key
    if magic not in (MAGIC, SNAPSHOT_MAGIC) or not in_range or math.isnan(expires):
        raise DamagedRecordError
    tokens = np.frombuffer(header_bytes, "<i4", count, FIXED_FIELDS.size).astype(np.int32)
    keys = fingerprint, namespace_hash, parent, key
    return RecordHeader(*keys, expires, position, tokens, is_snapshot=magic == SNAPSHOT_MAGIC)


def read_record(record: Bytes) -> tuple[RecordHeader, memoryview]:
    """Return a record's header and encoded KV, or raise `DamagedRecordError`."""
    header, kv = read_header(record), memoryview(record)[header_size(record) :]
    if len(record) != record_size(record) or checksum(kv) != FIXED_FIELDS.unpack_from(record)[5]:
        raise DamagedRecordError
    return header, kv
