"""All the tiers together. Only the step loop's thread calls it, except for `flush`."""

import threading
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from kvboost.cache.index import COPY, Chunk, ComputedKV
from kvboost.cache.pool import HostKV, KVPool, Loss
from kvboost.cache.store.codec import Codec
from kvboost.cache.store.costs import Cost
from kvboost.cache.store.fetch import Fetch, FetchRequest
from kvboost.cache.store.host import Host, PoolMemory
from kvboost.cache.store.record import Bytes, RecordHeader, write_record
from kvboost.cache.store.tier_client import PATIENCE, Loaded, TierClient
from kvboost.cache.store.writer import Job, Writer

PRIVATE = b"private:"  # namespaces that begin so never leave the pool


class TieredStore:
    """A chunk goes to the `outside` tiers when it is cached, and to the `host` when evicted."""

    def __init__(
        self,
        pool: KVPool,
        codec: Codec,
        space: bytes,
        host: TierClient | None,
        outside: Sequence[TierClient],
    ) -> None:
        self.codec, self.computing = codec, Cost()  # of a row of a prompt
        self._pool, self._space, self._host, self._outside = pool, space, host, outside
        self._shelves = [*([host] if host else []), *outside]
        self._record_of = partial(_record_of, codec)
        self._writer = Writer(pool, outside, self._record_of)
        pool.before_reuse = self._writer.vacate if outside else None
        self._catch_up(outside)

    def __bool__(self) -> bool:
        return bool(self._shelves)

    def fetch(self, need: FetchRequest) -> Fetch:
        fetch = Fetch(need, self.computing)
        if self._host:
            fetch.from_host(self._host)
        if self._outside:
            arguments = self._outside, self._promote
            threading.Thread(
                None, fetch.from_outside, "kvboost-fetch", arguments, daemon=True
            ).start()
        else:
            fetch.from_outside((), self._promote)
        return fetch

    def save(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks if self._outside else ():
            if label := self._label(chunk):
                lacking = [shelf for shelf in self._outside if not shelf.holds(label)]
                if lacking:
                    self._writer.add(Job(label, lacking, chunk.slots))

    def use(self, path: Sequence[Chunk]) -> None:
        """A text was read or hit in the pool. The tiers get what they lack, and note the use."""
        self.save(path)
        for shelf in self._outside:
            self._writer.then(partial(shelf.touch, [each.key for each in path]), dispensable=True)

    def retime(self, reading: ComputedKV, expires: float) -> None:
        given = reading.namespace, reading.tokens, reading.offset, expires
        if self._host:
            self._host.retime(*given)
        for shelf in self._outside:
            self._writer.then(partial(shelf.retime, *given))

    def sink(self, chunk: Chunk) -> None:
        """For a chunk that has just been evicted, before any slot is taken again."""
        self.save([chunk])
        if self._host and (label := self._label(chunk)) and not self._host.holds(label):
            self._host.keep(label, self._record_of(label, self._pool.read(chunk.slots)))

    @property
    def slots_held(self) -> int:
        """Of the pool's, by quantized records."""
        memory = self._host_tier.memory if self._host_tier else None
        return memory.slots if isinstance(memory, PoolMemory) else 0

    def give_way(self) -> bool:
        """Drop the oldest record in host memory, if there is any."""
        if self._host and self._host_tier and (oldest := self._host_tier.oldest()):
            self._host.discard([oldest])
            return True
        return False

    def tidy(self) -> None:
        if self._host:
            self._host.tidy()
        if any(shelf.untidy for shelf in self._outside):
            self._writer.wake()

    def clear(self) -> None:
        """The tiers of this machine. The remote one belongs to others too."""
        self._writer.drop()
        self._writer.flush()
        local = [shelf for shelf in self._shelves if shelf.name != "remote"]
        self._catch_up([shelf for shelf in local if shelf is not self._host])
        for shelf in local:
            shelf.empty()
        for shelf in self._shelves:
            shelf.counts.clear()

    def forget_pool(self) -> None:
        """Let go of all that lies in the pool, whose books are about to be thrown away."""
        self._writer.drop()
        if self._host and self.slots_held:
            self._host.empty()

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self.flush()
        self._writer.drop()
        self._pool.before_reuse = None  # or the pool would wait for the cycle collector

    def stats(self) -> dict[str, Any]:
        return {
            "tiers": {shelf.name: shelf.stats() for shelf in self._shelves},
            "pending_writes": len(self._writer),
            "dropped_writes": self._writer.dropped,
        }

    @property
    def _host_tier(self) -> Host | None:
        return self._host.tier if self._host and isinstance(self._host.tier, Host) else None

    def _label(self, chunk: Chunk) -> RecordHeader | None:
        """None if the chunk must stay in the pool."""
        if chunk.namespace.startswith(PRIVATE) or (chunk.movable == COPY).any():
            return None
        if (self._pool.loss[chunk.slots] == Loss.QUANTIZED).any():  # never twice
            return None
        return RecordHeader.of(chunk, self._space)

    def _promote(self, source: TierClient, loaded: Loaded) -> None:
        if nearer := self._outside[: self._outside.index(source)]:
            self._writer.add(Job(loaded.label, nearer, None, record=loaded.record))

    @staticmethod
    def _catch_up(shelves: Sequence[TierClient]) -> None:
        """A long list goes on being read after this returns."""
        for shelf in shelves:
            thread = threading.Thread(
                None, shelf.visit, "kvboost-news", [shelf.catch_up], daemon=True
            )
            thread.start()
            thread.join(PATIENCE)


def _record_of(codec: Codec, label: RecordHeader, kv: HostKV) -> Bytes:
    return write_record(label, codec.encode(kv, label.position))
