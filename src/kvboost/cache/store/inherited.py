"""Serves the records that an earlier release stored for the same model under another identity."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import add

from kvboost.cache.spec import HostKV, KVCacheSpec
from kvboost.cache.store.codec import Codec, Floats, from_float32, to_float32
from kvboost.cache.store.record import (
    Bytes,
    DamagedRecordError,
    RecordHeader,
    header_size,
    read_header,
    record_size,
)
from kvboost.cache.store.tier import Address, Feed, PersistentTier, PutResult, Query, Tier, Totals

MARK = "inherited:"  # begins the address of an inherited record


@dataclass(frozen=True)
class ReleasedLayout:
    """How an earlier release laid out a model's KV."""

    spec: KVCacheSpec
    frequencies: Sequence[Floats]
    convert: Callable[[Floats], Floats] = lambda kv: kv  # to today's layout


class ReleasedCodec(Codec):
    """Decodes an earlier release's records, and converts their KV for a pool of `spec`."""

    def __init__(self, layout: ReleasedLayout, bits: int, spec: KVCacheSpec) -> None:
        super().__init__(layout.spec, bits, layout.frequencies)
        self._convert, self._dtype = layout.convert, spec.numpy_dtype

    def decode(self, data: memoryview, tokens: int, position: int) -> HostKV:
        floats = to_float32(super().decode(data, tokens, position), self.spec.numpy_dtype)
        return from_float32(self._convert(floats), self._dtype)


@dataclass(frozen=True)
class Inherited:
    """The model fingerprint of the inherited records, and the codec that reads them."""

    fingerprint: bytes
    codec: Codec


class InheritingTier(Tier):
    """One tier made of a model's own records and those that it inherits, in the same store.

    New KV goes under the model's own fingerprint. An inherited record keeps its fingerprint when it
    is rewritten with a new expiry, or copied from another tier.
    """

    def __init__(self, own: Tier, inherited: Tier, inherited_fingerprint: bytes) -> None:
        self._own, self._inherited, self._fingerprint = own, inherited, inherited_fingerprint
        self.has_index = own.has_index

    def changes(self) -> Feed:
        yield from self._own.changes()  # first, because a catalog keeps the first of equal chunks
        for address, header_bytes in self._inherited.changes():
            yield MARK + address, header_bytes

    def find(self, query: Query, is_new: Callable[[Address], bool]) -> Feed:
        yield from self._own.find(query, is_new)
        for address, header_bytes in self._inherited.find(query, lambda x: is_new(MARK + x)):
            yield MARK + address, header_bytes

    def totals(self) -> Totals:
        return Totals(*map(add, self._own.totals(), self._inherited.totals()))

    def addresses(self) -> list[Address]:
        return self._own.addresses() + [MARK + x for x in self._inherited.addresses()]

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        found: dict[Address, Bytes | None] = {}
        for tier, mark, names in self._by_tier(addresses):
            found |= {mark + name: x for name, x in zip(names, tier.get(names), strict=True)}
        return [found[address] for address in addresses]

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        is_inherited = header.fingerprint == self._fingerprint
        address, displaced = (self._inherited if is_inherited else self._own).put(header, record)
        # Only the disk displaces records, and its addresses begin with their fingerprint.
        displaced = [MARK * x.startswith(self._fingerprint.hex()) + x for x in displaced]
        return PutResult(address and MARK * is_inherited + address, displaced)

    def touch(self, addresses: Sequence[Address]) -> list[Address]:
        by_tier = self._by_tier(addresses)
        return [mark + gone for tier, mark, names in by_tier for gone in tier.touch(names)]

    def delete(self, addresses: Sequence[Address]) -> None:
        for tier, _, names in self._by_tier(addresses):
            tier.delete(names)

    def close(self) -> None:
        self._own.close()
        self._inherited.close()

    def _by_tier(self, addresses: Sequence[Address]) -> Iterator[tuple[Tier, str, list[Address]]]:
        """Yield each tier that has any of the addresses, with its mark and its names for them."""
        for tier, mark in (self._own, ""), (self._inherited, MARK):
            if names := [x[len(mark) :] for x in addresses if x.startswith(MARK) == bool(mark)]:
                yield tier, mark, names


def holds_kv_like(tier: PersistentTier, codec: Codec) -> bool:
    """Return whether a tier's first intact chunk has the size that `codec` would give it."""
    for _, header_bytes in tier.sample():
        with suppress(DamagedRecordError):
            if header_bytes is not None and not (header := read_header(header_bytes)).is_snapshot:
                tokens = len(header.tokens)
                return record_size(header_bytes) - header_size(header_bytes) == codec.size(tokens)
    return False
