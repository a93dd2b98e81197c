"""The write-behind queue for the disk and remote tiers."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.spec import HostKV
from kvboost.cache.storage import KVStorage
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier_client import TierClient
from kvboost.process import python_is_exiting, start_thread

MAX_COPIED_BYTES = 256 << 20  # the most KV that may wait outside the pool
MAX_TASKS = 1024
FLUSH_TIMEOUT = 15.0  # seconds that `flush` waits for one write


@dataclass(eq=False)
class PendingWrite:
    """A chunk that waits to be written, as slots, as a copy of their KV, or as a whole record."""

    header: RecordHeader
    clients: Sequence[TierClient]
    slots: Ints | None  # None once the KV has been copied out of the pool
    kv: HostKV | None = None
    record: Bytes | None = None

    @property
    def copied_bytes(self) -> int:
        """The memory that this write holds outside the pool."""
        return self.kv.nbytes if self.kv is not None else len(self.record or b"")


class Writer:
    """Writes chunks in a background thread, which exists only while there is work.

    A pending write refers to slots of the pool, which costs no memory and does not prevent their
    eviction. Its KV is copied out only if the slots are about to be reused, and the write is
    dropped if such copies would exceed `MAX_COPIED_BYTES`.
    """

    def __init__(
        self,
        storage: KVStorage,
        clients: Sequence[TierClient],
        record_of: Callable[[RecordHeader, HostKV], Bytes],
    ) -> None:
        self._storage, self._clients, self._record_of = storage, clients, record_of
        self._pending: dict[bytes, PendingWrite] = {}
        self._tasks: deque[Callable[[], None]] = deque()
        self._changed, self._running = threading.Condition(), False
        self._copied_bytes = self.dropped = 0

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, write: PendingWrite) -> None:
        """Queue a write, replacing any pending write of the same chunk."""
        with self._changed:
            self._remove(write.header.key)
            self._enqueue(write)
        self.wake()

    def add_task(self, task: Callable[[], None], *, droppable: bool = False) -> None:
        """Run `task` after the pending writes. A `droppable` one is skipped if too many wait."""
        if not droppable or len(self._tasks) < MAX_TASKS:
            self._tasks.append(task)
            self.wake()

    def wake(self) -> None:
        """Start the background thread, unless it is running."""
        with self._changed:
            was_running, self._running = self._running, True
        if not was_running and start_thread(self._run, "kvboost-writer"):
            start_thread(self._delay_exit, "kvboost-flush", daemon=False)

    def before_overwrite(self, slots: Ints) -> None:
        """Copy out the KV that pending writes still need from these slots."""
        if not self._pending or not len(slots):
            return
        windows = self._storage.windows
        overwritten = np.zeros(
            windows.num_logical if windows else self._storage.num_slots, np.bool_
        )
        overwritten[slots] = True
        with self._changed:
            for write in list(self._pending.values()):
                if write.slots is not None and overwritten[write.slots].any():
                    self._remove(write.header.key)
                    # What a GPU's pool returns is pinned, and that memory is not for keeping.
                    write.kv = np.require(self._storage.read(write.slots), requirements="O")
                    write.slots = None
                    self._enqueue(write)

    def flush(self) -> None:
        """Wait until the queue is empty, or has made no progress for `FLUSH_TIMEOUT` seconds."""
        with self._changed:
            while self._running and self._changed.wait(FLUSH_TIMEOUT):
                pass

    def _delay_exit(self) -> None:
        """Keep the process alive while writes go on. A `multiprocessing` child skips `atexit`."""
        self.flush()
        while self._running and not python_is_exiting():
            self.flush()

    def drop_pending(self) -> None:
        with self._changed:
            self._pending.clear()
            self._copied_bytes = 0

    def _enqueue(self, write: PendingWrite) -> None:
        if (
            write.copied_bytes
            and self._copied_bytes
            and self._copied_bytes + write.copied_bytes > MAX_COPIED_BYTES
        ):
            self.dropped += 1
        else:
            self._pending[write.header.key] = write
            self._copied_bytes += write.copied_bytes

    def _remove(self, key: bytes) -> None:
        if write := self._pending.pop(key, None):
            self._copied_bytes -= write.copied_bytes

    def _run(self) -> None:
        while True:
            for client in self._clients:
                client.purge()
            with self._changed:
                self._changed.notify_all()
                if not (write := next(iter(self._pending.values()), None)) and not self._tasks:
                    self._running = False
                    return
            try:
                if write:
                    self._write(write)
                else:
                    self._tasks.popleft()()
            except Exception:  # such as running out of memory; the clients catch the tiers' errors
                self.dropped += 1

    def _write(self, write: PendingWrite) -> None:
        with self._changed:
            if self._pending.get(write.header.key) is not write:
                return
            # Dequeue only after the copy, or `before_overwrite` would not wait for it.
            try:
                kv = write.kv if write.slots is None else self._storage.read(write.slots)
            finally:
                self._remove(write.header.key)
        clients = [client for client in write.clients if client.write_breaker.allows_calls]
        if record := clients and (
            write.record if kv is None else self._record_of(write.header, kv)
        ):
            for client in clients:
                client.put(write.header, record)
