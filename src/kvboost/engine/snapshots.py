"""The scheduler's part for recurrent models: where snapshots are taken, and which are stored."""

import math
import time
from collections.abc import Collection
from dataclasses import replace

from kvboost.cache.index import Lookup
from kvboost.cache.manager import KVCacheManager
from kvboost.cache.snapshots import SnapshotPlace
from kvboost.cache.states import Target
from kvboost.engine.policy import SnapshotPlan, fork_places
from kvboost.engine.sequence import Sequence
from kvboost.step import StateRows

MAX_STATE_DRAFTS = 8  # for one sequence in a step, since each needs a state slot
# In the tiers, a text's snapshots are at least this many tokens apart, and at most this many if
# `chunk_size` is within the difference.
MIN_STORED_GAP, MAX_STORED_GAP = 16, 256


class SnapshotScheduler:
    """Plans each sequence's recurrent state. For other models, its methods do nothing."""

    def __init__(self, cache: KVCacheManager, interval: int, end_tokens: Collection[int]) -> None:
        self._cache, self._interval, self._end_tokens = cache, interval, end_tokens

    @property
    def is_in_pool(self) -> bool:
        """Whether the pool holds the running state. The Hugging Face fallback holds its own."""
        return bool(self._cache.recurrent and self._cache.recurrent.is_in_pool)

    def num_available(self, wanted: int) -> int:
        """Return how many of `wanted` states could be had, up to `MAX_STATE_DRAFTS`."""
        if not (recurrent := self._cache.recurrent) or not recurrent.is_in_pool:
            return wanted
        wanted = min(wanted, MAX_STATE_DRAFTS)
        if wanted <= recurrent.states.num_free:
            return wanted
        return min(wanted, recurrent.states.num_available)

    def prefix_lookup(self, sequence: Sequence) -> Lookup:
        """Return a sequence's lookup. A pinned text needs a snapshot before its last token too."""
        lookup = sequence.lookup
        if self._cache.recurrent and sequence.request.pins:
            return replace(lookup, max_prefix=len(lookup.tokens) - 1)
        return lookup

    def start(self, sequence: Sequence) -> None:
        """Give an admitted sequence the state after its prefix, and plan its snapshots."""
        if not (recurrent := self._cache.recurrent):
            return
        run_state, length = sequence.run_state, sequence.num_computed
        run_state.snapshot = recurrent.open(run_state.table)
        if not sequence.request.writes_cache:
            return
        shared = len(self._cache.exact_prefix(sequence.lookup))
        places = fork_places(sequence.tokens, shared, self._end_tokens)
        run_state.snapshots = SnapshotPlan(self._interval, places, stored_length=length)
        run_state.stops_at_snapshots = not recurrent.is_in_pool
        if length:
            self._send_to_tiers(sequence, length)

    def plan(self, sequence: Sequence, rows: int, drafts: int) -> StateRows | None:
        """Choose the state slots for a sequence's next `rows` rows, and for its draft tokens."""
        recurrent, run_state = self._cache.recurrent, sequence.run_state
        if not recurrent or not (state := run_state.table.state):
            return None
        due = []
        if plan := run_state.snapshots:
            plan.lengths = (sequence.next_positions(rows + drafts) + 1).tolist()
            due = [end for end, length in enumerate(plan.lengths, 1) if plan.place_at(length)]
        return recurrent.states.plan(state, rows, drafts, due)

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Go on from the state after the first `rows` rows of the pass that has just run."""
        if not (recurrent := self._cache.recurrent):
            return
        plan = sequence.run_state.snapshots

        def keep(target: Target) -> None:
            assert plan
            length = plan.lengths[target.rows - 1]
            self._save(sequence, length, plan.place_at(length))

        if state := sequence.run_state.table.state:
            recurrent.states.advance(state, keep, rows)
        elif plan and (place := plan.place_at(sequence.num_computed)):
            self._save(sequence, sequence.num_computed, place)

    def accept(self, sequence: Sequence, tokens: int) -> None:
        """Go on from the state after the accepted draft tokens, and forget the rejected ones."""
        if self._cache.recurrent and (state := sequence.run_state.table.state):
            self.advance(sequence, tokens)
            self._cache.recurrent.states.drop_targets(state)

    def save_last(self, sequence: Sequence) -> None:
        """Keep the state of a sequence that is leaving, since a later prompt may continue it."""
        if sequence.run_state.snapshots and sequence.num_computed and not sequence.active_repair:
            self._save(sequence, sequence.num_computed, SnapshotPlace.FORK)

    def _save(self, sequence: Sequence, length: int, place: SnapshotPlace | None) -> None:
        recurrent, run_state = self._cache.recurrent, sequence.run_state
        plan = run_state.snapshots
        assert recurrent and place and plan  # noqa: PT018
        if state := run_state.table.state:
            recurrent.save(sequence.slots[:length], state.current, place)
            gap = length - plan.stored_length
            is_wanted = place is not SnapshotPlace.INTERVAL or gap + self._interval > MAX_STORED_GAP
            if is_wanted and gap >= MIN_STORED_GAP:
                plan.stored_length = length
                self._send_to_tiers(sequence, length)
        elif (held := run_state.runner_state) and held.length == length:  # -1 after a failed pass
            recurrent.save_copy(sequence.slots[:length], held.snapshot(), place)

    def _send_to_tiers(self, sequence: Sequence, length: int) -> None:
        recurrent, retention = self._cache.recurrent, sequence.request.retention
        if recurrent and recurrent.is_in_pool and length <= sequence.exact_length:
            expires = time.time() + retention.ttl if retention and retention.ttl else math.inf
            text, last_slot = sequence.tokens[:length], int(sequence.slots[length - 1])
            recurrent.send_to_tiers(sequence.lookup, text, last_slot, expires)
