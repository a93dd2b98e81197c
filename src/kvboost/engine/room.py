"""The scheduler's part that decides what fits in the pool, and makes room for it."""

from collections.abc import Callable, Mapping

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.manager import KVCacheManager
from kvboost.engine import policy
from kvboost.engine.policy import OUTPUT_HEADROOM, Claim
from kvboost.engine.sequence import Sequence, Status
from kvboost.errors import BudgetError

# The next turn of a conversation forks near the end of the prompt, so this many tokens before the
# last window of the prompt are trimmed last.
FORK_MARGIN = 256
MIN_TRIMMED = 256  # tokens at a time, unless room is short


class Room:
    """Gets slots for the running sequences by eviction, and then by trimming their old tokens.

    If tokens can be trimmed, a prompt gets its windowed KV only as its rows are scheduled.
    `cache_kv` caches what a sequence has computed.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        running: Mapping[int, Sequence],
        cache_kv: Callable[[KVCacheManager, Sequence], None],
    ) -> None:
        self._cache, self._running, self._cache_kv = cache, running, cache_kv
        self._costs = cache.windows.costs if cache.windows else None

    # What fits.

    def fits(self, sequence: Sequence, prefix: Ints, move_sources: Ints | None = None) -> bool:
        """Return whether a waiting sequence that shares the slots `prefix` fits in the pool.

        Beside others, each must have room for some output. Alone, it needs its `slots_to_admit`.
        """
        with_headroom = min(sequence.request.max_slots, len(sequence.tokens) + OUTPUT_HEADROOM)
        more = (with_headroom if self._running else sequence.slots_to_admit) - len(prefix)
        if move_sources is None:
            claims = [Claim(prefix, more, may_trim=not sequence.request.pins)]
        else:
            claims = [Claim(np.append(prefix, move_sources), more)]
        for other in self._running.values():
            more = min(OUTPUT_HEADROOM, other.request.max_slots - len(other.slots))
            claims.append(Claim(other.slots, more, other.may_trim))
        return self._claims_fit(claims)

    def is_filled_by(self, sequence: Sequence) -> bool:
        """Return whether a sequence runs alone and can get no more slots, even by preemption."""
        claim = Claim(sequence.slots, 1, sequence.may_trim)
        return len(self._running) == 1 and not self._claims_fit([claim])

    def refusal(self, sequence: Sequence) -> BudgetError:
        """Return the error for a sequence that does not fit even alone."""
        return BudgetError(
            f"the prompt and its output may take {sequence.slots_to_admit:,} tokens of KV, but "
            f"{len(self._cache.pinned_slots):,} of the cache's {self._cache.num_slots:,} are "
            "pinned; pin less, or raise max_cache_bytes"
        )

    def _claims_fit(self, claims: list[Claim]) -> bool:
        pinned = Claim(self._cache.pinned_slots, 0)
        return policy.fits([*claims, pinned], self._cache.num_slots, self._costs)

    # Taking slots.

    def take_for_prompt(self, sequence: Sequence, count: int, may_evict: bool) -> None:
        """Give an admitted sequence slots for the last `count` tokens of its prompt."""
        costs = None if sequence.active_repair else self._costs
        if may_evict:
            self._cache.relieve_memory_pressure(costs.slots_for_sequence(count) if costs else count)
        self._make(costs.slots_for(count, 0) if costs else count)
        self._cache.extend(sequence.run_state.table, count, trimmed=bool(costs))

    def take_for_next_row(self, sequence: Sequence) -> bool:
        """Give a sequence what its next row lacks, and return whether there was room."""
        if sequence.status is Status.DECODING:
            return len(sequence.slots) == len(sequence.tokens) or bool(self.append(sequence, 1))
        return not sequence.num_ready_rows or bool(self.take_for_rows(sequence, 1))

    def take_for_rows(self, sequence: Sequence, count: int) -> int:
        """Give a sequence's next `count` rows windowed KV, and return how many of them can run."""
        if not (windows := self._cache.windows):
            return count
        slots = sequence.slots[sequence.next_positions(count)]
        if not len(lacking := slots[windows.is_trimmed(slots)]):
            return count
        self._make(windows.costs.slots_for(0, len(lacking)))
        return count - len(lacking) + self._cache.add_windows(lacking)

    def append(self, sequence: Sequence, count: int) -> int:
        """Append as many as `count` slots to a sequence, and return how many there was room for."""
        self._make(count)
        self._cache.extend(sequence.run_state.table, count := min(count, self._cache.num_free))
        return count

    def _make(self, count: int) -> None:
        self._cache.make_room(count)
        for spares_fork in (True, False) if self._costs else ():
            for sequence in self._running.values():
                if self._cache.num_free >= count:
                    return
                self._trim(sequence, spares_fork)

    # Trimming.

    def trim_long_sequences(self) -> None:
        """Trim the sequences that the pool cannot hold whole, before they evict everything else."""
        for sequence in self._running.values() if self._costs else ():
            if len(sequence.tokens) > self._cache.num_slots:
                self._trim(sequence, spares_fork=True, at_least=MIN_TRIMMED)

    def _trim(self, sequence: Sequence, spares_fork: bool, at_least: int = 1) -> None:
        """Trim the tokens of a sequence that neither it nor any other needs whole."""
        cache, length = self._cache, sequence.num_computed
        assert cache.windows
        if spares_fork:
            length = min(length, len(sequence.request.prompt)) - FORK_MARGIN
        slots = sequence.slots[: self._first_visible(sequence, length)]
        slots, needed = slots[~cache.windows.is_trimmed(slots)], [cache.pinned_slots]
        if len(slots) < at_least:
            return
        for other in self._running.values():
            needed.append(other.slots[self._first_visible(other, other.num_computed) :])
            needed.append(other.run_state.table.move_sources)
        if len(slots := slots[~np.isin(slots, np.concatenate(needed))]) >= at_least:
            if cache.tiers:  # which store only whole tokens
                self._cache_kv(cache, sequence)
            cache.trim(slots)

    def _first_visible(self, sequence: Sequence, position: int) -> int:
        """Return the first token whose windowed KV a sequence needs to go on from `position`."""
        return max(0, position - self._costs.window + 1) if self._costs and sequence.may_trim else 0
