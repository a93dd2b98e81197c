"""Loads from the tiers the KV that the pool lacks for one request."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kvboost.arrays import Ints
from kvboost.cache.index import Namespace
from kvboost.cache.store.catalog import Entry, Hit
from kvboost.cache.store.costs import CostEstimator, loading_is_faster
from kvboost.cache.store.tier import READ_AHEAD_RECORDS, Query
from kvboost.cache.store.tier_client import STALL_TIMEOUT, LoadedRecord, TierClient

BATCH_RECORDS = 8
MIN_LOAD_TOKENS = 8  # a shorter extension of the prefix is not worth a load
# Reading a tier's change feed may take this share of the time to prefill the missing tokens.
MAX_FEED_SHARE = 0.1
MAX_FEED_SECONDS = 1.0


@dataclass(frozen=True)
class FetchRequest:
    """A prompt to look for in the tiers, with the parts of it that the pool already has."""

    namespace: Namespace
    tokens: Ints
    offset: int
    prefix_length: int  # of the exact prefix in the pool
    # Which tokens the pool already has as moved text, or None if the request allows no moves.
    matched_in_pool: NDArray[np.bool_] | None
    # For a recurrent model, the lengths at which a snapshot would beat those in the pool.
    snapshot_lengths: range = range(0)
    shared: "FetchRequest | None" = None  # the same prompt in the shared namespace


@dataclass
class _Progress:
    done: threading.Event = field(default_factory=threading.Event)
    last_made: float = field(default_factory=lambda: time.monotonic())


class Fetch:
    """One request's loads from the tiers, and their results.

    The lists of records are only appended to, so the scheduler can take what has arrived while the
    fetch thread still waits on a stalled tier.
    """

    def __init__(
        self, request: FetchRequest, prefill_cost: CostEstimator, progress: _Progress | None = None
    ) -> None:
        self.prefix_records: list[tuple[int, int, LoadedRecord]] = []  # by prompt range, ascending
        self.moved_records: list[LoadedRecord] = []
        self.snapshots: list[LoadedRecord] = []
        self._request, self._prefill_cost = request, prefill_cost
        self._prefix_length, self._covered = request.prefix_length, request.matched_in_pool
        self._loaded: dict[bytes, LoadedRecord] = {}
        self._last_loaded: dict[TierClient, Entry] = {}
        self._progress, self._is_shared = progress or _Progress(), progress is not None
        # The shared namespace is searched last, and only past the prefix that was found here.
        self.shared = request.shared and Fetch(request.shared, prefill_cost, self._progress)
        self.length_to_beat = 0

    @property
    def is_finished(self) -> bool:
        """Whether the fetch has ended, or has made no progress for `STALL_TIMEOUT` seconds."""
        progress = self._progress
        return progress.done.is_set() or time.monotonic() - progress.last_made > STALL_TIMEOUT

    @property
    def namespace(self) -> Namespace:
        return self._request.namespace

    def wait(self, seconds: float) -> None:
        self._progress.done.wait(seconds)

    def load_from_host(self, host: TierClient) -> None:
        host.run_exclusive(partial(self._load_exact, host))
        host.run_exclusive(partial(self._load_moved, host))
        # The other tiers may yet bring the KV up to a later snapshot of the host's.
        if self._request.snapshot_lengths:
            for limit in self._prefix_length, len(self._request.tokens):
                host.run_exclusive(partial(self._load_snapshot, host, limit))
        if (shared := self._shared_if_needed()) and host.may_hold(shared.namespace):
            shared.load_from_host(host)

    def load_from_persistent(
        self, clients: Sequence[TierClient], promote: Callable[[TierClient, LoadedRecord], None]
    ) -> None:
        """Search the persistent tiers, nearest first, and then read ahead in them.

        `promote` is called with each loaded record and the tier that it came from.
        """

        def read(client: TierClient, load: Callable[[TierClient], None]) -> None:
            num_loaded = len(self._loaded)
            client.run_exclusive(partial(load, client))
            for loaded in list(self._loaded.values())[num_loaded:]:
                promote(client, loaded)

        try:
            length_after: dict[TierClient, int] = {}
            for client in clients:
                if self._num_missing():
                    read(client, self._search)
                length_after[client] = self._prefix_length
            # A farther tier may have brought the KV up to a later snapshot of a nearer one.
            for client, length in length_after.items():
                if self._request.snapshot_lengths and length < self._prefix_length:
                    read(client, self._load_snapshot)
            if shared := self._shared_if_needed():
                holders = [client for client in clients if client.may_hold(shared.namespace)]
                shared.load_from_persistent(holders, promote)
        finally:
            self._progress.done.set()
        for client, entry in self._last_loaded.items():
            with client.catalog() as catalog:
                successors = catalog.successors(entry, READ_AHEAD_RECORDS)
            ahead = [later for later in successors if later.header.key not in self._loaded]
            if ahead and client in clients and not self._is_shared:
                client.run_exclusive(partial(client.read_ahead, ahead))

    def _resumable_length(self, limit: int) -> int:
        """Return the length of the longest snapshot at hand, up to `limit`."""
        lengths = (x.header.position + 1 - self._request.offset for x in self.snapshots)
        return max([self._request.snapshot_lengths.start - 1, *(n for n in lengths if n <= limit)])

    def _found_length(self) -> int:
        """Return the length of the longest exact prefix at hand, in either namespace."""
        return max(self._prefix_length, self.length_to_beat)

    def _shared_if_needed(self) -> "Fetch | None":
        if not self.shared or not (missing := self._num_missing()):
            return None
        self.shared.length_to_beat = len(self._request.tokens) - missing
        return self.shared

    def _num_missing(self) -> int:
        found = self._prefix_length
        found = self._resumable_length(found) if self._request.snapshot_lengths else found
        return len(self._request.tokens) - found

    def _search(self, client: TierClient) -> None:
        prefill_seconds = self._prefill_cost.estimate(self._num_missing())
        if not (self._is_shared or client.is_catching_up) and loading_is_faster(
            client.feed_cost.estimate(1), prefill_seconds and MAX_FEED_SHARE * prefill_seconds
        ):
            client.sync_catalog(MAX_FEED_SECONDS)
        request, moved_from = self._request, None if self._covered is None else self._found_length()
        client.find(Query(request.namespace, request.tokens, request.offset, moved_from))
        self._load_exact(client)
        self._load_snapshot(client)
        self._load_moved(client)

    def _load_exact(self, client: TierClient) -> None:
        request = self._request
        with client.catalog() as catalog:
            hits = catalog.exact_hits(
                request.namespace, request.tokens, request.offset, self._prefix_length
            )
        if not hits or (tokens_saved := hits[-1].end - self._found_length()) < MIN_LOAD_TOKENS:
            return
        self._load(client, hits, tokens_saved)
        for hit in hits:
            if not (loaded := self._loaded_record(hit)):
                return
            self.prefix_records.append((hit.start, hit.end, loaded))
            self._prefix_length = hit.end

    def _load_snapshot(self, client: TierClient, limit: int | None = None) -> None:
        """Load the tier's last intact snapshot within `limit`, by default the KV that was found."""
        request = self._request
        if not (lengths := request.snapshot_lengths):
            return
        limit = min(self._prefix_length if limit is None else limit, lengths[-1])
        with client.catalog() as catalog:
            hits = catalog.snapshots_along(
                request.namespace, request.tokens[:limit], request.offset
            )
        for hit in reversed(hits):
            if (tokens_saved := hit.end - self._resumable_length(limit)) < MIN_LOAD_TOKENS:
                return
            self._load(client, [hit], tokens_saved)
            if loaded := self._loaded_record(hit):
                self.snapshots.append(loaded)

    def _load_moved(self, client: TierClient) -> None:
        if (covered := self._covered) is None:
            return
        with client.catalog() as catalog:
            hits = catalog.moved_hits(
                self._request.namespace, self._request.tokens, self._found_length()
            )
        hits = [hit for hit in hits if not covered[hit.start : hit.end].all()]
        self._load(client, hits, sum(int((~covered[h.start : h.end]).sum()) for h in hits))
        for hit in hits:
            if loaded := self._loaded_record(hit):
                covered[hit.start : hit.end] = True
                self.moved_records += [loaded] * (
                    not any(other is loaded for other in self.moved_records)
                )

    def _loaded_record(self, hit: Hit) -> LoadedRecord | None:
        """Return the record of a hit, if it has been loaded."""
        loaded = self._loaded.get(hit.entry.header.key)
        return loaded if loaded and loaded.header.is_same_chunk(hit.entry.header) else None

    def _load(self, client: TierClient, hits: Sequence[Hit], tokens_saved: int) -> None:
        """Load the hits in batches, for as long as that beats prefilling `tokens_saved` tokens."""
        entries = list(dict.fromkeys(hit.entry for hit in hits if not self._loaded_record(hit)))
        tokens = client.size_in_tokens(entries)
        for start in range(0, len(entries), BATCH_RECORDS):
            if self.is_finished or not loading_is_faster(
                client.load_cost.estimate(tokens), self._prefill_cost.estimate(tokens_saved)
            ):
                return
            for entry, loaded in client.load(entries[start : start + BATCH_RECORDS]).items():
                self._loaded[entry.header.key] = loaded
                if not entry.header.is_snapshot:
                    self._last_loaded[client] = entry
            self._progress.last_made = time.monotonic()
