"""The tier in host memory. Only the step loop's thread calls it."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from kvboost.arrays import Ints
from kvboost.cache.pool import KVPool
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier import Address, Put


class Memory(Protocol):
    total: int  # bytes

    def place(self, record: Bytes) -> Any:
        """None if there is no room."""

    def read(self, placed: Any) -> Bytes: ...

    def free(self, placed: Any) -> None: ...


class OwnMemory:
    """Beside the pool, and pinned if that is on a CUDA device."""

    def __init__(self, budget: int, device: torch.device) -> None:
        self.total, self._used, self._pinned = budget, 0, device.type == "cuda"

    def place(self, record: Bytes) -> memoryview | None:
        if self._used + len(record) > self.total:
            return None
        array = torch.empty(len(record), dtype=torch.uint8, pin_memory=self._pinned).numpy()
        array[:] = np.frombuffer(record, np.uint8)
        self._used += len(record)
        return array.data

    def read(self, placed: memoryview) -> Bytes:
        return placed

    def free(self, placed: memoryview) -> None:
        self._used -= len(placed)


class PoolMemory:
    """The pool's own slots, as bytes. On a CPU, one budget then bounds plain and quantized KV."""

    def __init__(self, pool: KVPool) -> None:
        self._pool, self.total = pool, pool.slots.total * pool.spec.bytes_per_token
        self.slots = 0  # how many it holds

    def place(self, record: Bytes) -> tuple[Ints, int] | None:
        spec = self._pool.spec
        count = -(-len(record) // spec.bytes_per_token)
        if count > self._pool.slots.free:
            return None
        slots, padded = self._pool.take(count), bytes(record).ljust(count * spec.bytes_per_token)
        kv = np.frombuffer(padded, spec.numpy_dtype).reshape(
            spec.num_layers, 2, spec.kv_heads, count, -1
        )
        self._pool.write(slots, kv)
        self.slots += count
        return slots, len(record)

    def read(self, placed: tuple[Ints, int]) -> Bytes:
        return self._pool.read(placed[0]).ravel().view(np.uint8)[: placed[1]].data

    def free(self, placed: tuple[Ints, int]) -> None:
        self._pool.slots.release(placed[0])
        self.slots -= len(placed[0])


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
