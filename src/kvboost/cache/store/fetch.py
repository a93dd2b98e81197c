"""Loads from the tiers what one request lacks."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.store.catalog import Entry, Hit
from kvboost.cache.store.costs import Cost, pays
from kvboost.cache.store.tier_client import STALL_TIMEOUT, Loaded, TierClient

BATCH, AHEAD = 8, 4  # records
MIN_LOAD_TOKENS = 8  # tokens
NEWS_SHARE = 0.1  # of the time to compute what is missing, that asking a tier for news may take


@dataclass(frozen=True)
class FetchRequest:
    namespace: Namespace
    tokens: Ints
    offset: int
    exact: int  # how long a prefix the pool has
    movable: NDArray[np.bool_] | None  # the tokens that it has in any way; None if none may move


class Fetch:
    """The lists only grow, so the loop may take what there is while a stalled tier hangs on."""

    def __init__(self, need: FetchRequest, computing: Cost) -> None:
        self.exact: list[tuple[int, int, Loaded]] = []  # ranges of the prompt, ever further
        self.moved: list[Loaded] = []
        self._need, self._computing = need, computing
        self._reached, self._found = need.exact, need.movable
        self._loaded: dict[bytes, Loaded] = {}
        self._last: dict[TierClient, Entry] = {}
        self._done, self._progress = threading.Event(), time.monotonic()

    @property
    def is_finished(self) -> bool:
        return self._done.is_set() or time.monotonic() - self._progress > STALL_TIMEOUT

    def wait(self, seconds: float) -> None:
        self._done.wait(seconds)

    def from_host(self, host: TierClient) -> None:
        host.visit(partial(self._extend, host))
        host.visit(partial(self._add_moved, host))

    def from_outside(
        self, shelves: Sequence[TierClient], promote: Callable[[TierClient, Loaded], None]
    ) -> None:
        """The nearest first. `promote` is told of each record, and where it was found."""
        try:
            for shelf in shelves:
                known = len(self._loaded)
                if self._missing():
                    shelf.visit(partial(self._search, shelf))
                for loaded in list(self._loaded.values())[known:]:
                    promote(shelf, loaded)
        finally:
            self._done.set()
        for shelf, entry in self._last.items():
            with shelf.catalogue() as catalogue:
                following = catalogue.following(entry, AHEAD)
            ahead = [each for each in following if each.label.key not in self._loaded]
            if ahead and shelf in shelves:
                shelf.visit(partial(shelf.read_ahead, ahead))

    def _missing(self) -> int:
        return len(self._need.tokens) - self._reached

    def _search(self, shelf: TierClient) -> None:
        computing = self._computing.estimate(self._missing())
        if pays(shelf.news_cost.estimate(1), computing and NEWS_SHARE * computing):
            shelf.catch_up()
        self._extend(shelf)
        self._add_moved(shelf)

    def _extend(self, shelf: TierClient) -> None:
        need = self._need
        with shelf.catalogue() as catalogue:
            hits = catalogue.exact(need.namespace, need.tokens, need.offset, self._reached)
        if not hits or (gained := hits[-1].end - self._reached) < MIN_LOAD_TOKENS:
            return
        self._load(shelf, hits, gained)
        for hit in hits:
            if not (loaded := self._got(hit)):
                return
            self.exact.append((hit.start, hit.end, loaded))
            self._reached = hit.end

    def _add_moved(self, shelf: TierClient) -> None:
        if (found := self._found) is None:
            return
        with shelf.catalogue() as catalogue:
            hits = catalogue.moved(self._need.namespace, self._need.tokens, self._reached)
        hits = [hit for hit in hits if not found[hit.start : hit.end].all()]
        self._load(shelf, hits, sum(int((~found[h.start : h.end]).sum()) for h in hits))
        for hit in hits:
            if loaded := self._got(hit):
                found[hit.start : hit.end] = True
                self.moved += [loaded] * (not any(each is loaded for each in self.moved))

    def _got(self, hit: Hit) -> Loaded | None:
        loaded = self._loaded.get(hit.entry.label.key)
        return loaded if loaded and loaded.label.is_of_the_same(hit.entry.label) else None

    def _load(self, shelf: TierClient, hits: Sequence[Hit], gained: int) -> None:
        """Batch by batch, for as long as the measured speed beats computing `gained` tokens."""
        entries = list(dict.fromkeys(hit.entry for hit in hits if not self._got(hit)))
        tokens = sum(len(entry.label.tokens) for entry in entries)
        for start in range(0, len(entries), BATCH):
            if self.is_finished or not pays(
                shelf.load_cost.estimate(tokens), self._computing.estimate(gained)
            ):
                return
            for entry, loaded in shelf.load(entries[start : start + BATCH]).items():
                self._loaded[entry.label.key], self._last[shelf] = loaded, entry
            self._progress = time.monotonic()
