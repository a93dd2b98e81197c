"""The scheduler's decisions. There are no phases: a sequence just wants some rows.

A want of up to half a step is short. Short ones go first, so that a long prompt stalls neither
replies nor cache hits; and they are let in beside it only up to half a step, so that it moves on.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kvboost.arrays import Ints, common_prefix

WORTH_A_WAIT = 8  # rows; waiting costs a step
MOST_OVERTAKES = 16  # of one request, so that none starves


@dataclass(frozen=True)
class Claim:
    """The slots that a sequence holds, perhaps with others, and how many more it may come to."""

    held: Ints
    more: int


def share_rows(wanted: Sequence[int], budget: int) -> list[int]:
    """Rows for each sequence: the short wants, least first, and then the oldest."""
    shares, long = [0] * len(wanted), budget // 2 + 1
    for number in sorted(range(len(wanted)), key=lambda number: min(wanted[number], long)):
        shares[number] = min(wanted[number], budget)
        budget -= shares[number]
    return shares


def has_rows(wanted: Sequence[int], more: int, budget: int) -> bool:
    """Whether one that wants `more` rows may join those that are running."""
    half = budget // 2
    return sum(wanted) < budget or more + sum(want for want in wanted if want <= half) <= half


def fits(claims: Sequence[Claim], total: int) -> bool:
    """Whether all can finish in `total` slots, so that none ever waits for another's."""
    more = sum(claim.more for claim in claims)
    if more + sum(len(claim.held) for claim in claims) <= total:
        return True
    return more + len(np.unique(np.concatenate([claim.held for claim in claims]))) <= total


def should_wait(wanted: Ints, cached: int, being_read: Iterable[tuple[Ints, Ints]]) -> bool:
    """Whether another is computing rows that `wanted` shares with it and has not cached.

    Each other is a prompt, and the positions in it that are new.
    """
    return any(
        np.count_nonzero((new >= cached) & (new < common_prefix(wanted, prompt))) >= WORTH_A_WAIT
        for prompt, new in being_read
    )


def may_overtake(overtaken: int, prompt: Ints, running: Iterable[Ints]) -> bool:
    """Whether to go before a request that has no room yet, and was `overtaken` so many times.

    It pays if most of the prompt is a running one's: the two then share slots, and each reading.
    """
    return overtaken < MOST_OVERTAKES and any(
        2 * common_prefix(prompt, other) > len(prompt) for other in running
    )
