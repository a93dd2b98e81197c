"""The index, the pool and the tiers together, inside their budgets."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np
from torch import Tensor

from kvboost.arrays import Ints
from kvboost.cache.index import Change, Chunk, Chunker, ComputedKV, Index, Match, Namespace, Prefix
from kvboost.cache.memory import free_host_memory
from kvboost.cache.pool import KVPool, Loss
from kvboost.cache.retention import Retention, RetentionTracker
from kvboost.cache.store.tiered import TieredStore
from kvboost.engine.request import Request
from kvboost.engine.stats import Tally
from kvboost.errors import BudgetError
from kvboost.options import Eviction, Generation, GenerationMode, Options
from kvboost.reuse import worth_continuing

RESERVE = 256 << 20  # bytes of the machine's memory that the cache gives way to keep free

InUse = Callable[[], Iterable[Ints]]  # slots that evicting their chunks would not free


class KVCacheManager:
    """Each chunk of the index holds one reference to each of its slots."""

    def __init__(
        self,
        pool: KVPool,
        tiers: TieredStore,
        chunker: Chunker,
        options: Options,
        by_snapshots: bool = False,
    ) -> None:
        self._by_snapshots = by_snapshots
        self.pool, self.tiers, self.tally = pool, tiers, Tally()
        self.index = Index(chunker, options.eviction)
        self.keeper = RetentionTracker(self.index)
        self._max_chunks = options.max_chunks

    def prefix(self, request: Request) -> Prefix:
        if not request.reads_cache:
            return Prefix()
        prompt = request.prompt
        prefix = self.index.exact_prefix(request.namespace, prompt, request.offset)
        if request.mode is GenerationMode.CHUNK_KV_REUSE:
            longer = self.index.continued(request.namespace, prompt, prefix)
            if worth_continuing(len(prefix), len(longer), len(prompt)):
                prefix = longer
        prefix = prefix.cut(request.reusable)
        return prefix.cut(self.pool.snapshots.reach(prefix.slots)) if self._by_snapshots else prefix

    def matches(self, request: Request, prefix: Prefix) -> list[Match]:
        if request.mode is not GenerationMode.CHUNK_KV_REUSE or not request.reads_cache:
            return []
        return self.index.moved(request.namespace, request.prompt, len(prefix))

    def take(self, count: int, in_use: InUse, loss: Loss = Loss.NONE) -> Ints:
        """Fresh slots, evicting chunks until there are enough."""
        self.make_room(count, in_use)
        return self.pool.take(count, loss)

    def make_room(self, count: int, in_use: InUse, *, sinks: bool = True) -> None:
        """As far as it can. Quantized records go last: they hold more tokens for their room."""
        slots = self.pool.slots
        if slots.free >= count:
            return
        held = np.zeros(slots.touched, np.bool_)
        for each in in_use():
            held[each] = True
        with closing(self._victims()) as victims:
            for chunk in victims:
                if not held[chunk.slots].all():
                    self._evict(chunk, sinks)
                if slots.free >= count:
                    return
        while slots.free < count and self.tiers.slots_held:
            self.tiers.give_way()
        while slots.free < count and self.pool.snapshots.give_way(self.keeper.pinned_slots):
            pass

    @property
    def pinned_slots(self) -> Ints:
        """With those of the snapshots of pinned text."""
        own = self.keeper.pinned_slots
        return (
            np.concatenate([own, *self.pool.snapshots.slots_on(own)]) if self._by_snapshots else own
        )

    def keep_snapshot(self, anchor: int, outline: object, data: Tensor, in_use: InUse) -> None:
        """Unless it would take half the pool."""
        if 2 * (count := self.pool.snapshots.slots_for(data)) <= self.pool.slots.total:
            self.make_room(count, in_use)
            self.pool.snapshots.write(anchor, outline, data)

    def relieve(self, count: int, in_use: InUse) -> None:
        """Shrink, if filling `count` more slots would leave the machine short of memory."""
        if not self.pool.kv.is_cpu:
            return
        wanted = RESERVE + count * self.pool.spec.bytes_per_token
        if (short := wanted - free_host_memory()) > 0:
            self.shrink(-(-short // self.pool.spec.bytes_per_token), in_use)
            while free_host_memory() < wanted and self.tiers.give_way():
                pass

    def shrink(self, count: int, in_use: InUse) -> None:
        """Evict so many slots' worth, and give all free memory back to the system."""
        self.make_room(self.pool.slots.free + count, in_use, sinks=False)
        self.pool.free_memory()

    def store(
        self, reading: ComputedKV, terms: Retention | None = None, keep: Generation | None = None
    ) -> int:
        """Returns how many chunks were added and fit. A pin that cannot hold raises at the end."""
        change, most = self.index.insert(reading), self._max_chunks
        if self._by_snapshots:
            cached = self.index.exact_prefix(reading.namespace, reading.tokens)
            self.pool.snapshots.hand_over(reading.slots, cached.slots)
        self.account(change)
        if keep:
            for chunk in (each for each in change.path if each.position < keep.keep_tokens):
                chunk.kept_until = max(chunk.kept_until, time.time() + keep.keep_seconds)
        pins = len(self.keeper.pinned.union(change.path)) if terms and terms.pin else 0
        refused = bool(most and pins > most)
        if terms:
            self.keeper.grant(change.path, Retention(terms.pin and not refused, terms.ttl))
        self.tiers.use(change.path)
        if terms and change.path:
            self.tiers.retime(reading, change.path[-1].expires)
        self.trim()
        if refused:
            raise BudgetError(f"{pins:,} chunks would be pinned, but max_chunks is {most:,}")
        return sum(chunk in self.index for chunk in change.added)

    def account(self, change: Change) -> None:
        """Bring the pool's books up to date with the index."""
        for chunk in change.added:
            self.pool.slots.share(chunk.slots)
            self.keeper.watch(chunk)
            if self.index.eviction is Eviction.IMPORTANCE:
                chunk.key_norm = self.pool.key_norm(chunk.slots)
                self.index.renew([chunk])
        for slots in change.released:
            self.pool.slots.release(slots)

    def trim(self) -> None:
        """Hold `max_chunks`."""
        with closing(self._victims()) as victims:
            while self._max_chunks and len(self.index) > self._max_chunks:
                self._evict(next(victims), sinks=True)

    def tidy(self) -> None:
        """Let go of what has outlived its time."""
        for chunk in self.keeper.expired():
            self._drop(chunk)
        self.tiers.tidy()

    def quantize(self, namespace: Namespace) -> None:
        """Make a namespace's KV what a tier would give back. It is for measuring that loss."""
        pool, codec = self.pool, self.tiers.codec
        for chunk in self.index if codec.lossy else ():
            fresh = pool.loss[chunk.slots] != Loss.QUANTIZED
            if chunk.namespace == namespace and fresh.any():
                pool.vacate(chunk.slots)
                data = memoryview(codec.encode(pool.read(chunk.slots), chunk.position))
                kv = codec.decode(data, len(chunk.slots), chunk.position)
                pool.write(chunk.slots[fresh], kv[:, :, :, fresh])
                pool.loss[chunk.slots] = Loss.QUANTIZED

    def clear(self, beginning: bytes) -> None:
        """The namespaces that begin so, in the pool."""
        for chunk in [each for each in self.index if each.namespace.startswith(beginning)]:
            self._drop(chunk)

    def reset(self) -> None:
        for chunk in list(self.index):
            self._drop(chunk)
        self.tiers.clear()
        self.tally.clear()

    def start_over(self) -> None:
        """Forget all chunks and references, without relying on any of them."""
        self.tiers.forget_pool()
        self.index = Index(self.index.chunker, self.index.eviction)
        self.keeper = RetentionTracker(self.index)
        self.pool.start_over()

    def stats(self) -> dict[str, Any]:
        slots = self.pool.slots
        # Counted from the chunks, not from the references, so that a leak would show.
        cached = np.zeros(slots.touched, np.bool_)
        for chunk in self.index:
            cached[chunk.slots] = True
        cached_slots = int(np.count_nonzero(cached)) + self.tiers.slots_held
        cached_slots += self.pool.snapshots.slots_held
        return {
            "hot_chunks": len(self.index),
            "hot_memory_mb": cached_slots * self.pool.spec.bytes_per_token / 1e6,
            **self.tally.stats(),
            "total_slots": slots.total,
            "free_slots": slots.free,
            "cached_slots": cached_slots,
            "pinned_slots": len(self.pinned_slots),
            "snapshots": len(self.pool.snapshots),
            "bytes_per_token": self.pool.spec.bytes_per_token,
            **self.tiers.stats(),
        }

    def _victims(self) -> Generator[Chunk, None, None]:
        """Those that a request asked to keep go last, as far as they fill half the pool."""
        now, spared = time.time(), 0
        with closing(self.index.victims()) as victims:
            for chunk in victims:
                if chunk.kept_until > now and 2 * spared < self.pool.slots.total:
                    spared += len(chunk.slots)
                else:
                    yield chunk
        if spared:
            yield from self.index.victims()

    def _evict(self, chunk: Chunk, sinks: bool) -> None:
        self._drop(chunk)
        self.tally["evictions"] += 1
        if sinks:
            self.tiers.sink(chunk)

    def _drop(self, chunk: Chunk) -> None:
        self.index.remove(chunk)
        self.keeper.forget(chunk)
        self.pool.slots.release(chunk.slots)
