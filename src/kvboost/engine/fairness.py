"""The scheduler's part that shares admission, steps and the pool among owners, such as API keys.

Owners get equal shares. `priority` orders only the requests of one owner, so no value of it can
starve another.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, count

from kvboost.arrays import count_distinct
from kvboost.engine import policy
from kvboost.engine.sequence import Sequence, Status

MIN_FAIR_ROWS = 4  # that an owner gets in a step, however little the others need
# While another owner has been active this recently, steps are kept short for its next request.
RECENT_SECONDS = 60
SHORT_STEP_PASSES = 8  # such a step's rows take this many times a pass's fixed cost
MIN_SHORT_STEP_ROWS = 64


class AdmissionOrder:
    """Lets owners take turns at admission."""

    def __init__(self) -> None:
        self._last_turn, self._turns = Counter[str](), count(1)

    def arrange(self, waiting: list[Sequence], running: Iterable[Sequence]) -> list[Sequence]:
        """Order each owner's sequences by priority, and the owners by how many each has running."""
        places, keys = Counter(x.request.owner for x in running), {}
        for sequence in sorted(waiting, key=lambda x: x.request.generation.priority):
            keys[sequence] = places[owner := sequence.request.owner], self._last_turn[owner]
            places[owner] += 1
        return sorted(waiting, key=keys.__getitem__)

    def record_start(self, sequence: Sequence) -> None:
        self._last_turn[sequence.request.owner] = next(self._turns)


def first_blocking(
    sequence: Sequence, blocked: Collection[Sequence], running: Collection[Sequence]
) -> Sequence | None:
    """Return the first of the `blocked` sequences, which wait for room, that holds this one back.

    It may pass those of another owner that has a sequence running, since that owner is not starved.
    """
    served = {x.request.owner for x in running} - {sequence.request.owner} if blocked else set()
    return next((x for x in blocked if x.request.owner not in served), None)


def preemption_victim(running: Collection[Sequence]) -> Sequence:
    """Return the sequence to preempt, from the owner that holds the most slots.

    It is that of the lowest priority. Among equals it is the newest that is decoding.
    """
    groups = list(_by_owner(running).values())
    largest = max(groups, key=_slots_held) if len(groups) > 1 else groups[0]
    return max(
        reversed(largest),
        key=lambda x: (x.request.generation.priority, x.status is Status.DECODING),
    )


def victims_for(
    sequence: Sequence, running: Iterable[Sequence], num_slots: int
) -> Iterator[Sequence]:
    """Yield the sequences of other owners that may be preempted for `sequence`, in order.

    Its own owner must be within its share of the pool, and theirs over it. An owner keeps at least
    one sequence, so that a long one is never starved by short ones.
    """
    owners = _by_owner(x for x in running if not x.request.background)
    own = owners.pop(sequence.request.owner, [])
    share = num_slots / (len(owners) + 1)
    needed = _slots_held(own) + len(sequence.tokens) + policy.OUTPUT_HEADROOM
    if sequence.request.background or needed > share:
        return
    while over := [x for group in owners.values() if _is_over(group, share) for x in group]:
        yield (victim := preemption_victim(over))
        owners[victim.request.owner].remove(victim)


class StepSharer:
    """Divides the rows of each step among the running sequences."""

    def __init__(self) -> None:
        self._last_active: dict[str, float] = {}  # when each owner last had a sequence running
        self._steps = 0
        self._least_pass_seconds = self._least_row_seconds = math.inf

    def record_pass(self, rows: int, seconds: float) -> None:
        """Record a forward pass, which has at least one row.

        Only the best times count. Means would rise with the load, and give a busy owner more rows.
        """
        self._least_pass_seconds = min(self._least_pass_seconds, seconds)
        self._least_row_seconds = min(self._least_row_seconds, seconds / rows)

    def break_even(self) -> int | None:
        """Return how many rows cost as much as the shortest pass, once a pass has been timed."""
        if not 0 < self._least_row_seconds < math.inf:
            return None
        return max(MIN_FAIR_ROWS, round(self._least_pass_seconds / self._least_row_seconds))

    def share(self, sequences: list[Sequence], wanted: list[int], budget: int) -> list[int]:
        """Return each sequence's rows.

        An owner's rows are capped at those of the owner that wants the fewest. The cap is never
        below the break-even point, at which rows cost as much as the pass's fixed part. So each
        owner waits about as long for another's rows as for its own.
        """
        wants = dict(zip(sequences, wanted, strict=True))
        groups = _by_owner(x for x in sequences if wants[x]).values()
        # The owner that has waited longest goes first, in case there are more owners than rows.
        owners = sorted(groups, key=lambda group: max(x.last_step for x in group))
        break_even = self.break_even() or budget
        if self._is_contended(sequences):
            budget = min(budget, max(MIN_SHORT_STEP_ROWS, SHORT_STEP_PASSES * break_even))
        demands = [sum(wants[x] for x in group) for group in owners]
        foreground = (not all(x.request.background for x in group) for group in owners)
        cap = max(break_even, min(compress(demands, foreground), default=budget))
        totals = policy.share_equally([min(demand, cap) for demand in demands], budget)
        self._steps += 1
        shares = dict.fromkeys(sequences, 0)
        for group, total in zip(owners, totals, strict=True):
            shares |= _share_within({x: wants[x] for x in group}, total, budget)
        for sequence in compress(shares, shares.values()):
            sequence.last_step = self._steps
        return list(shares.values())

    def _is_contended(self, sequences: list[Sequence]) -> bool:
        """Note who is active, and return whether several owners have been so recently."""
        now = time.monotonic()
        active = {x.request.owner: now for x in sequences if not x.request.background}
        recent = {k: x for k, x in self._last_active.items() if x > now - RECENT_SECONDS}
        self._last_active = recent | active
        return len(self._last_active) > 1


def _share_within(wants: dict[Sequence, int], rows: int, budget: int) -> dict[Sequence, int]:
    """Divide one owner's rows. By priority, decoders take turns and prefills go oldest first."""
    decoding = [x for x in wants if x.status is Status.DECODING]
    prefilling = [x for x in wants if x.status is not Status.DECODING]
    decoding.sort(key=lambda x: (x.request.generation.priority, x.last_step))
    prefilling.sort(key=lambda x: x.request.generation.priority)
    # Decoders that could take every row leave half to prefills, or none would ever start.
    waiting_rows = sum(wants[x] for x in prefilling if not x.request.background)
    served = decoding[: rows - min(waiting_rows, rows // 2) * (len(decoding) >= rows)]
    rows_left = [wants[x] if x.request.background else x.num_rows_left for x in prefilling]
    shares = policy.share_rows(
        [wants[x] for x in prefilling], rows - len(served), rows_left, budget
    )
    return dict.fromkeys(served, 1) | dict(zip(prefilling, shares, strict=True))


def _by_owner(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    owners = defaultdict(list)
    for sequence in sequences:
        owners[sequence.request.owner].append(sequence)
    return owners


def _is_over(sequences: list[Sequence], share: float) -> bool:
    reserved = sum(
        min(policy.OUTPUT_HEADROOM, x.request.max_slots - len(x.slots)) for x in sequences
    )
    return len(sequences) > 1 and _slots_held(sequences) + reserved > share


def _slots_held(sequences: list[Sequence]) -> int:
    return count_distinct(x.slots for x in sequences)
