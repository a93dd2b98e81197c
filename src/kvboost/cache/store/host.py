"""The host memory tier. Only the thread that runs the step calls it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.storage import KVStorage
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier import Address, Feed, PutResult, Tier


class RecordMemory(Protocol):
    """The memory in which the host tier keeps its records."""

    total: int  # bytes

    def store(self, record: Bytes) -> Any:
        """Copy a record in and return a handle to it, or None if there is no room."""

    def read(self, handle: Any) -> Bytes: ...

    def free(self, handle: Any) -> None: ...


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

    def store(self, record: Bytes) -> tuple[Ints, int] | None:
        spec = self._storage.spec
        count = -(-len(record) // spec.bytes_per_token)
        if (slots := self._lender.lend(count)) is None:
            return None
        padded = np.frombuffer(bytes(record).ljust(count * spec.bytes_per_token), spec.numpy_dtype)
        self._storage.write(slots, padded.reshape(spec.host_shape(count)))
        return slots, len(record)

    def read(self, handle: tuple[Ints, int]) -> Bytes:
        return self._storage.read(handle[0]).ravel().view(np.uint8)[: handle[1]].data

    def free(self, handle: tuple[Ints, int]) -> None:
        self._lender.reclaim(handle[0])


class HostTier(Tier):
    """A tier in this process's memory, which evicts the least recently used record."""

    def __init__(self, memory: RecordMemory) -> None:
        self.memory = memory
        self._handles: OrderedDict[Address, Any] = OrderedDict()

    def oldest(self) -> Address | None:
        return next(iter(self._handles), None)

    def changes(self) -> Feed:
        yield from ()

    def get(self, addresses: Sequence[Address]) -> list[Bytes | None]:
        handles = map(self._handles.get, addresses)
        return [None if handle is None else self.memory.read(handle) for handle in handles]

    def touch(self, addresses: Sequence[Address]) -> list[Address]:
        for address in reversed(addresses):
            self._handles.move_to_end(address)
        return []

    def put(self, header: RecordHeader, record: Bytes) -> PutResult:
        if len(record) > self.memory.total:
            return PutResult(None)
        displaced = [header.name] if header.name in self._handles else []
        self.delete(displaced)
        while (handle := self.memory.store(record)) is None:
            if not (oldest := self.oldest()):
                return PutResult(None, displaced)
            self.delete([oldest])
            displaced.append(oldest)
        self._handles[header.name] = handle
        return PutResult(header.name, displaced)

    def delete(self, addresses: Sequence[Address]) -> None:
        for address in addresses:
            if address in self._handles:
                self.memory.free(self._handles.pop(address))
