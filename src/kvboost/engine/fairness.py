"""The scheduler's part that shares admission, steps and the pool among owners, such as API keys.

Owners get equal shares. `priority` orders only the requests of one owner, so no value of it can
starve another.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from itertools import count

import numpy as np

from kvboost.engine import policy
from kvboost.engine.moving import PassCost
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

    def of(self, waiting: list[Sequence], running: Iterable[Sequence]) -> list[Sequence]:
        """Order each owner's sequences by priority, and the owners by how many each has running."""
        places, keys = Counter(x.request.owner for x in running), {}
        for sequence in sorted(waiting, key=lambda x: x.request.generation.priority):
            keys[sequence] = places[owner := sequence.request.owner], self._last_turn[owner]
            places[owner] += 1
        return sorted(waiting, key=keys.__getitem__)

    def record_start(self, sequence: Sequence) -> None:
        self._last_turn[sequence.request.owner] = next(self._turns)


def first_to_respect(
    sequence: Sequence, blocked: list[Sequence], running: Collection[Sequence]
) -> Sequence | None:
    """Return the first of the sequences that wait for room that `sequence` may not simply pass.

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


def victim_for(sequence: Sequence, running: Iterable[Sequence], num_slots: int) -> Sequence | None:
    """Return another owner's sequence to preempt, so that `sequence` gets its share of the pool.

    An owner keeps at least one sequence, so that a long one is never starved by short ones.
    """
    if sequence.request.background:
        return None
    owners = _by_owner(x for x in running if not x.request.background)
    own = owners.pop(sequence.request.owner, [])
    share = num_slots / (len(owners) + 1)
    if _slots_held(own) + len(sequence.tokens) + policy.OUTPUT_HEADROOM > share:
        return None
    over = [x for group in owners.values() if _is_over(group, share) for x in group]
    return preemption_victim(over) if over else None


class StepSharer:
    """Divides the rows of each step among the running sequences."""

    def __init__(self) -> None:
        self._last_active: dict[str, float] = {}  # of the last two owners, the latest last
        self._steps = 0

    def share(
        self, sequences: list[Sequence], wanted: list[int], budget: int, cost: PassCost | None
    ) -> list[int]:
        """Return each sequence's rows.

        No owner gets more than the owner that wants the fewest, or than the rows that take as long
        as the pass itself, whichever is more. So each spends about as long on others' rows as on
        its own.
        """
        wants = dict(zip(sequences, wanted, strict=True))
        groups = _by_owner(x for x in sequences if wants[x]).values()
        # The owner that has waited longest goes first, in case there are more owners than rows.
        owners = sorted(groups, key=lambda group: max(x.last_step for x in group))
        demands = [sum(wants[x] for x in group) for group in owners]
        cheap_rows = max(MIN_FAIR_ROWS, round(cost[0] / cost[1])) if cost else budget
        if self._is_contended(sequences):
            budget = min(budget, max(MIN_SHORT_STEP_ROWS, SHORT_STEP_PASSES * cheap_rows))
        limit = max(cheap_rows, min(demands, default=0))
        totals = policy.share_equally([min(demand, limit) for demand in demands], budget)
        self._steps += 1
        shares = dict.fromkeys(sequences, 0)
        for group, total in zip(owners, totals, strict=True):
            group.sort(key=_turn)
            rows_left = [x.num_rows_left if not x.request.background else wants[x] for x in group]
            rows = policy.share_rows([wants[x] for x in group], total, rows_left, budget)
            for sequence, share in zip(group, rows, strict=True):
                shares[sequence] = share
                sequence.last_step = self._steps if share else sequence.last_step
        return list(shares.values())

    def _is_contended(self, sequences: list[Sequence]) -> bool:
        now = time.monotonic()
        for owner in _by_owner(x for x in sequences if not x.request.background):
            self._last_active.pop(owner, None)
            self._last_active = dict([*self._last_active.items(), (owner, now)][-2:])
        return len(self._last_active) > 1 and min(self._last_active.values()) > now - RECENT_SECONDS


def _turn(sequence: Sequence) -> tuple[int, int]:
    """Order by priority. Decoding sequences take turns, and prefills go oldest first."""
    is_decoding = sequence.status is Status.DECODING
    return sequence.request.generation.priority, sequence.last_step * is_decoding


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
    return len(np.unique(np.concatenate([[], *(x.slots for x in sequences)])))
