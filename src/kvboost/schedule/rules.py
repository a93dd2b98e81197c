"""The scheduler's three decisions. There are no phases: a sequence just wants some rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints, common_prefix


@dataclass(frozen=True)
class Claim:
    """The slots that a sequence holds, perhaps with others, and how many more it may come to."""

    held: Ints
    more: int


def share_rows(wanted: Sequence[int], budget: int) -> list[int]:
    """Rows for each sequence: first those that want one, so replies flow, then oldest first."""
    shares = [0] * len(wanted)
    for number in sorted(range(len(wanted)), key=lambda number: wanted[number] > 1):
        shares[number] = min(wanted[number], budget)
        budget -= shares[number]
    return shares


def fits(claims: Sequence[Claim], total: int) -> bool:
    """Whether all can finish in `total` slots, so that none ever waits for another's."""
    more = sum(claim.more for claim in claims)
    if more + sum(len(claim.held) for claim in claims) <= total:
        return True
    return more + len(np.unique(np.concatenate([claim.held for claim in claims]))) <= total


def should_wait(wanted: Ints, cached: int, being_read: Iterable[Ints]) -> bool:
    """Whether a prompt that is being read will give `wanted` a longer prefix than it has now."""
    return any(common_prefix(wanted, other) > cached for other in being_read)
