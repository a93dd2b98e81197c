"""The scheduler's part that decides what fits in the pool, and makes room for it."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from kvboost.arrays import Ints
from kvboost.cache.manager import KVCacheManager
from kvboost.engine import policy
from kvboost.engine.policy import OUTPUT_HEADROOM, Claim
from kvboost.engine.sequence import Sequence, Status
from kvboost.errors import BudgetError

# Later prompts fork near the end of a prompt or of its `keep_tokens`. So the window before each,
# and this many more tokens, are trimmed last.
FORK_MARGIN = 256
MIN_TRIMMED = 256  # tokens at a time, unless room is short


class Room:
    """Gets slots for the running sequences by eviction, and then by trimming old tokens.

    Only a sequence that the pool could not hold whole is trimmed, since trimmed text makes for
    worse hits. A prompt gets its windowed KV only as its rows are scheduled.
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

    def fits(
        self,
        sequence: Sequence,
        prefix: Ints,
        move_sources: Ints | None = None,
        without: Collection[Sequence] = (),
    ) -> bool:
        """Return whether a waiting sequence that shares the slots `prefix` fits in the pool.

        Beside others, each must have room for some output. Alone, it needs its `slots_to_admit`.
        The running sequences in `without` are taken to be gone.
        """
        with_headroom = min(sequence.request.max_slots, len(sequence.tokens) + OUTPUT_HEADROOM)
        more = (with_headroom if self._running else sequence.slots_to_admit) - len(prefix)
        if move_sources is None:
            claims = [self._claim(sequence, prefix, more)]
        else:
            claims = [Claim(np.append(prefix, move_sources), more)]
        for other in (x for x in self._running.values() if x not in without):
            more = min(OUTPUT_HEADROOM, other.request.max_slots - len(other.slots))
            claims.append(self._claim(other, other.slots, more))
        return self._claims_fit(claims)

    def is_filled_by(self, sequence: Sequence) -> bool:
        """Return whether a sequence runs alone and can get no more slots, even by preemption."""
        claim = self._claim(sequence, sequence.slots, 1)
        others = (x for x in self._running.values() if x is not sequence)
        return all(other.request.background for other in others) and not self._claims_fit([claim])

    def has_spare(self, count: int) -> bool:
        """Return whether `count` slots can be had by evicting only expendable chunks."""
        if (missing := count - self._cache.num_free) <= 0:
            return True
        expendable = np.concatenate([[], *(x.slots for x in self._cache.index.expendable())])
        in_use = np.concatenate([[], *(x.slots for x in self._running.values())])
        return len(np.setdiff1d(expendable, in_use)) >= missing

    def refusal(self, sequence: Sequence) -> BudgetError:
        """Return the error for a sequence that does not fit even alone."""
        return BudgetError(
            f"the prompt and its output may take {sequence.slots_to_admit:,} tokens of KV, but "
            f"{len(self._cache.pinned_slots):,} of the cache's {self._cache.num_slots:,} are "
            "pinned; pin less, or raise max_cache_bytes"
        )

    def _claim(self, sequence: Sequence, held: Ints, more: int) -> Claim:
        return Claim(held, more, self._may_trim(sequence, len(held) + more))

    def _may_trim(self, sequence: Sequence, length: int) -> bool:
        """Return whether a sequence is trimmed at this length. A repair and a pin need it whole."""
        if not self._costs or sequence.active_repair or sequence.request.pins:
            return False
        return length > self._cache.num_slots - len(self._cache.pinned_slots)

    def _claims_fit(self, claims: list[Claim]) -> bool:
        pinned = Claim(self._cache.pinned_slots, 0)
        return policy.fits([*claims, pinned], self._cache.num_slots, self._costs)

    # Taking slots.

    def take_for_prompt(self, sequence: Sequence, count: int, may_evict: bool) -> None:
        """Give an admitted sequence slots for the last `count` tokens of its prompt."""
        costs = None if sequence.active_repair else self._costs
        if may_evict:
            self._cache.relieve_memory_pressure(costs.slots_for_sequence(count) if costs else count)
        self._make_room(costs.slots_for(count, 0) if costs else count)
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
        self._make_room(windows.costs.slots_for(0, len(lacking)))
        return count - len(lacking) + self._cache.make_whole(lacking)

    def append(self, sequence: Sequence, count: int) -> int:
        """Append as many as `count` slots to a sequence, and return how many there was room for."""
        self._make_room(count)
        self._cache.extend(sequence.run_state.table, count := min(count, self._cache.num_free))
        return count

    def _make_room(self, count: int) -> None:
        self._cache.make_room(count)
        for spares_forks in True, False:
            for sequence in self._running.values() if self._costs else ():
                if self._cache.num_free < count and self._trim(sequence, spares_forks):
                    self._cache.make_room(count)  # a cached copy may share what was trimmed

    # Trimming.

    def trim_long_sequences(self) -> None:
        """Trim the sequences that the pool cannot hold whole, before they evict everything else."""
        for sequence in self._running.values():
            if self._may_trim(sequence, len(sequence.tokens)):
                self._trim(sequence, spares_forks=True, at_least=MIN_TRIMMED)

    def _trim(self, sequence: Sequence, spares_forks: bool, at_least: int = 1) -> bool:
        """Trim a sequence's tokens that no sequence needs whole, and return whether any were."""
        cache, request = self._cache, sequence.request
        assert cache.windows
        slots = sequence.slots[: self._num_unneeded(sequence)]
        needed = [cache.pinned_slots]
        if spares_forks:
            margin, kept = cache.windows.costs.window + FORK_MARGIN, request.generation.keep_tokens
            slots = slots[: max(0, min(sequence.num_computed, len(request.prompt)) - margin)]
            needed.append(slots[max(0, kept - margin) : kept])
        if len(slots := slots[~cache.windows.is_trimmed(slots)]) < at_least:
            return False
        for other in self._running.values():
            needed += [other.slots[self._num_unneeded(other) :], other.run_state.table.move_sources]
        if len(slots := slots[~np.isin(slots, np.concatenate(needed))]) < at_least:
            return False
        if cache.tiers:  # which store only whole tokens
            self._cache_kv(cache, sequence)
        cache.trim(slots)
        return True

    def _num_unneeded(self, sequence: Sequence) -> int:
        """Return how many of its first tokens a running sequence does not need whole."""
        if not self._costs or not self._may_trim(sequence, len(sequence.tokens) + OUTPUT_HEADROOM):
            return 0
        return max(0, sequence.num_computed - self._costs.window + 1)
