"""Fetches KV from the tiers for waiting sequences, while the running ones go on."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, takewhile
from weakref import WeakSet

from kvboost.cache.index import Lookup
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.promotion import promote, start_fetch
from kvboost.cache.store.fetch import MIN_LOAD_TOKENS, Fetch
from kvboost.cache.store.tiered import PRIVATE
from kvboost.engine.sequence import Sequence
from kvboost.reuse import find_prefix

FIRST_WAIT = 0.005  # seconds given to a new fetch, so that a quick miss costs no step
IDLE_WAIT = 0.02  # seconds given to a fetch when nothing else can run


class FetchStatus(Enum):
    NOT_NEEDED = auto()
    PENDING = auto()
    ARRIVED = auto()  # and waiting outside the pool, until `promote`


@dataclass(frozen=True)
class _Active:
    sequence: Sequence
    lookup: Lookup
    fetch: Fetch


class Prefetcher:
    """Fetches for one sequence at a time, which bounds the KV that waits outside the pool."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._active: _Active | None = None
        self._served: WeakSet[Lookup] = WeakSet()  # a preempted sequence has a new lookup

    def start_next(self, order: list[Sequence]) -> None:
        """Start a fetch for the first waiting sequence that needs one, unless one is under way."""
        active = self._active
        if active and active.sequence.lookup is active.lookup and active.sequence.is_waiting:
            if not (active.fetch.is_finished and self._holds_up_others(active.sequence, order)):
                return
            self.promote()
        self._active = None
        for sequence in order if self._cache.tiers else ():
            if sequence.is_waiting and self.poll(sequence) is FetchStatus.PENDING:
                fetch = start_fetch(self._cache, sequence.lookup)
                self._active = _Active(sequence, sequence.lookup, fetch)
                fetch.wait(FIRST_WAIT)
                return

    def _holds_up_others(self, sequence: Sequence, order: list[Sequence]) -> bool:
        """Return whether another owner's sequence, or one that goes first, waits for a fetch."""
        ahead = takewhile(lambda x: x is not sequence, order)
        others = chain(ahead, (x for x in order if x.request.owner != sequence.request.owner))
        return any(x.is_waiting and self.poll(x) is FetchStatus.PENDING for x in others)

    def poll(self, sequence: Sequence) -> FetchStatus:
        """Check on a sequence's fetch, and give it up if the pool now has its prompt anyway."""
        lookup, cache = sequence.lookup, self._cache
        if not cache.tiers or not sequence.reads_cache or lookup in self._served:
            return FetchStatus.NOT_NEEDED
        active = self._active if self._active and self._active.lookup is lookup else None
        missing = len(lookup.tokens) - len(find_prefix(cache, lookup))
        if missing < MIN_LOAD_TOKENS or lookup.namespace.startswith(PRIVATE):
            self._served.add(lookup)
            if active:
                self._active = None
            return FetchStatus.NOT_NEEDED
        return FetchStatus.ARRIVED if active and active.fetch.is_finished else FetchStatus.PENDING

    def promote(self) -> None:
        """Put the KV that has arrived into the pool."""
        if active := self._active:
            self._active = None
            self._served.add(active.lookup)
            promote(self._cache, active.lookup, active.fetch)

    def wait(self) -> None:
        if self._active:
            self._active.fetch.wait(IDLE_WAIT)

    def discard(self) -> None:
        """Drop the fetch under way. Its sequence will be fetched for again."""
        self._active = None
