"""Writes to the disk and the remote tier behind the requests."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.storage import HostKV, KVStorage
from kvboost.cache.store.record import Bytes, RecordHeader
from kvboost.cache.store.tier_client import TierClient

MOST_COPIED = 256 << 20  # bytes that may wait outside the pool
MOST_CHORES = 1024
PATIENCE = 15.0  # seconds that `flush` waits for one write


@dataclass(eq=False)
class Job:
    label: RecordHeader
    shelves: Sequence[TierClient]
    source: Ints | None  # slots, until they are copied
    kv: HostKV | None = None
    record: Bytes | None = None

    @property
    def copied(self) -> int:
        return self.kv.nbytes if self.kv is not None else len(self.record or b"")


class Writer:
    """A job waits as slots of the pool, which costs nothing and keeps nothing from eviction.

    Only if its slots are about to be used again is its KV copied out; past the bound it is dropped.
    The thread exists while there are jobs.
    """

    def __init__(
        self,
        pool: KVStorage,
        shelves: Sequence[TierClient],
        record_of: Callable[[RecordHeader, HostKV], Bytes],
    ) -> None:
        self._pool, self._shelves, self._record_of = pool, shelves, record_of
        self._jobs: dict[bytes, Job] = {}
        self._chores: deque[Callable[[], None]] = deque()
        self._changed, self._working = threading.Condition(), False
        self._copied = self.dropped = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def add(self, job: Job) -> None:
        with self._changed:
            self._remove(job.label.key)
            self._admit(job)
        self.wake()

    def then(self, chore: Callable[[], None], *, dispensable: bool = False) -> None:
        """Do it once the jobs are written."""
        if not dispensable or len(self._chores) < MOST_CHORES:
            self._chores.append(chore)
            self.wake()

    def wake(self) -> None:
        with self._changed:
            if not self._working:
                threading.Thread(target=self._work, name="kvboost-writer", daemon=True).start()
                atexit.register(self.flush)
                self._working = True

    def vacate(self, slots: Ints) -> None:
        """These slots are about to be overwritten."""
        if not self._jobs or not len(slots):
            return
        going = np.zeros(self._pool.num_slots, np.bool_)
        going[slots] = True
        with self._changed:
            for job in list(self._jobs.values()):
                if job.source is not None and going[job.source].any():
                    self._remove(job.label.key)
                    job.kv, job.source = self._pool.read(job.source), None
                    self._admit(job)

    def flush(self) -> None:
        with self._changed:
            while self._working and self._changed.wait(PATIENCE):
                pass

    def drop(self) -> None:
        with self._changed:
            self._jobs.clear()
            self._copied = 0

    def _admit(self, job: Job) -> None:
        if job.copied and self._copied and self._copied + job.copied > MOST_COPIED:
            self.dropped += 1
        else:
            self._jobs[job.label.key] = job
            self._copied += job.copied

    def _remove(self, key: bytes) -> None:
        if job := self._jobs.pop(key, None):
            self._copied -= job.copied

    def _work(self) -> None:
        while True:
            for shelf in self._shelves:
                shelf.tidy()
            with self._changed:
                self._changed.notify_all()
                if not (job := next(iter(self._jobs.values()), None)) and not self._chores:
                    self._working = False
                    atexit.unregister(self.flush)
                    return
            try:
                if job:
                    self._write(job)
                else:
                    self._chores.popleft()()
            except Exception:  # such as a lack of memory; the tiers' own errors end in the shelf
                self.dropped += 1

    def _write(self, job: Job) -> None:
        with self._changed:
            if self._jobs.get(job.label.key) is not job:
                return
            try:  # it leaves the queue after the copy, or `vacate` would not wait for that
                kv = job.kv if job.source is None else self._pool.read(job.source)
            finally:
                self._remove(job.label.key)
        shelves = [each for each in job.shelves if each.writing.allows]
        if record := shelves and (job.record if kv is None else self._record_of(job.label, kv)):
            for shelf in shelves:
                shelf.keep(job.label, record)
