"""The tier in host memory. Only the step loop's thread calls it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.storage import KVStorage
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier import Address, Put


class Memory(Protocol):
    total: int  # bytes

    def place(self, record: Bytes) -> Any:
        """None if there is no room."""

    def read(self, placed: Any) -> Bytes: ...

    def free(self, placed: Any) -> None: ...


class SlotLender(Protocol):
    """The part of the cache manager through which records get slots of the pool."""

    storage: KVStorage

    def lend(self, count: int) -> Ints | None: ...

    def reclaim(self, slots: Ints) -> None: ...


class PoolMemory:
    """Keeps records in slots of the pool, so that one budget bounds plain and quantized KV."""

    def __init__(self, lender: SlotLender) -> None:
        self._lender, self._storage = lender, lender.storage
        self.total = self._storage.num_slots * self._storage.spec.bytes_per_token

    def place(self, record: Bytes) -> tuple[Ints, int] | None:
        spec = self._storage.spec
        count = -(-len(record) // spec.bytes_per_token)
        if (slots := self._lender.lend(count)) is None:
            return None
        padded = np.frombuffer(bytes(record).ljust(count * spec.bytes_per_token), spec.numpy_dtype)
        self._storage.write(slots, padded.reshape(spec.num_layers, 2, spec.kv_heads, count, -1))
        return slots, len(record)

    def read(self, placed: tuple[Ints, int]) -> Bytes:
        return self._storage.read(placed[0]).ravel().view(np.uint8)[: placed[1]].data

    def free(self, placed: tuple[Ints, int]) -> None:
        self._lender.reclaim(placed[0])


class Host:
    """The least recently used record gives way."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._placed: OrderedDict[Address, Any] = OrderedDict()

    def oldest(self) -> Address | None:
        return next(iter(self._placed), None)

    def news(self) -> Iterator[tuple[Address, Bytes | None]]:
        yield from ()

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        placed = map(self._placed.get, addresses)
        return [None if each is None else self.memory.read(each) for each in placed]

    def touch(self, addresses: Sequence[Address]) -> None:
        for address in reversed(addresses):
            self._placed.move_to_end(address)

    def put(self, label: RecordHeader, record: Bytes) -> Put:
        if len(record) > self.memory.total:
            return Put(None)
        displaced = [label.name] if label.name in self._placed else []
        self.delete(displaced)
        while (placed := self.memory.place(record)) is None:
            if not (oldest := self.oldest()):
                return Put(None, displaced)
            self.delete([oldest])
            displaced.append(oldest)
        self._placed[label.name] = placed
        return Put(label.name, displaced)

    def delete(self, addresses: Sequence[Address]) -> None:
        for address in addresses:
            if address in self._placed:
                self.memory.free(self._placed.pop(address))
