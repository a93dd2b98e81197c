"""The scheduler's rules, as functions of plain numbers and arrays.

A sequence that needs at most half a step's rows is called short. Short ones are served first, so
that a long prefill stalls neither decoding nor cache hits. They are admitted beside it only up to
half a step, so that the long prefill keeps moving too.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvboost.arrays import Ints, common_prefix, count_distinct
from kvboost.cache.snapshots import SnapshotPlace
from kvboost.cache.windows import WindowCosts

OUTPUT_HEADROOM = 64  # output tokens for which admission reserves slots
MIN_SHARED_ROWS = 8  # to wait for another sequence's prefill, since waiting costs a step
MAX_OVERTAKES = 16  # of one request, so that none starves


@dataclass(frozen=True)
class Claim:
    """The slots that a sequence holds, perhaps shared with others, and how many more it needs."""

    held: Ints
    more: int
    may_trim: bool = False  # it needs windowed KV only for its last tokens


def share_rows(
    wanted: Sequence[int], rows: int, rows_left: Sequence[int] = (), budget: int = 0
) -> list[int]:
    """Divide `rows` among sequences: short ones first, smallest first, and then in order.

    `rows_left` says which are short, by a step's `budget`. The defaults are `wanted` and `rows`.
    """
    shares, long, sizes = [0] * len(wanted), (budget or rows) // 2 + 1, rows_left or wanted
    for number in sorted(range(len(wanted)), key=lambda number: min(sizes[number], long)):
        shares[number] = min(wanted[number], rows)
        rows -= shares[number]
    return shares


def share_equally(wanted: Sequence[int], budget: int) -> list[int]:
    """Divide a budget equally, and give what some do not want to the others."""
    shares = [0] * len(wanted)
    for done, number in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        shares[number] = min(wanted[number], -(-budget // (len(wanted) - done)))
        budget -= shares[number]
    return shares


def has_rows(wanted: Sequence[int], more: int, budget: int, rows_left: Sequence[int] = ()) -> bool:
    """Return whether a sequence that needs `more` rows may join running ones that need `wanted`."""
    half = budget // 2
    short = sum(x for x, left in zip(wanted, rows_left or wanted, strict=True) if left <= half)
    return sum(wanted) < budget or more + short <= half


def fits(claims: Sequence[Claim], total: int, costs: WindowCosts | None = None) -> bool:
    """Return whether all the claims can be met from `total` slots. Shared slots count once."""
    more = sum(claim.more for claim in claims)
    if more + sum(len(claim.held) for claim in claims) <= total:
        return True
    tokens = more + count_distinct(claim.held for claim in claims)
    if not costs:
        return tokens <= total
    kept = [claim for claim in claims if not claim.may_trim]
    whole = sum(claim.more for claim in kept) + count_distinct(claim.held for claim in kept)
    whole += (len(claims) - len(kept)) * costs.min_whole_tokens
    return costs.slots_for(tokens, min(tokens, whole)) <= total


def should_wait(prompt: Ints, cached: int, prefilling: Iterable[tuple[Ints, Ints]]) -> bool:
    """Return whether another sequence is computing a prefix of `prompt` past its `cached` tokens.

    `prefilling` has each other sequence's prompt, and the positions in it that are new.
    """
    return any(
        np.count_nonzero((new >= cached) & (new < common_prefix(prompt, other))) >= MIN_SHARED_ROWS
        for other, new in prefilling
    )


def may_overtake(times_overtaken: int, prompt: Ints, running: Iterable[Ints]) -> bool:
    """Return whether `prompt` may be admitted before an older request that has no room yet.

    It may if it shares most of its tokens with a running sequence, since it then needs few slots.
    """
    return times_overtaken < MAX_OVERTAKES and any(
        2 * common_prefix(prompt, other) > len(prompt) for other in running
    )


def fork_places(prompt: Ints, shared: int, end_tokens: Collection[int]) -> dict[int, SnapshotPlace]:
    """Return the lengths at which later prompts are likely to diverge from this one.

    They are the ends of messages, the `shared` length at which this prompt left the cached text,
    and the last token that a repeat could reuse.
    """
    message_ends = np.flatnonzero(np.isin(prompt, list(end_tokens))) + 1
    places = dict.fromkeys(message_ends.tolist(), SnapshotPlace.MESSAGE_END)
    return places | dict.fromkeys([shared, len(prompt) - 1], SnapshotPlace.FORK)


@dataclass
class SnapshotPlan:
    """Where a running sequence of a recurrent model takes snapshots."""

    interval: int
    places: dict[int, SnapshotPlace]  # by length, besides the multiples of `interval`
    stored_length: int  # of the last snapshot that went to the tiers
    lengths: list[int] = field(default_factory=list)  # after each row of the pass in progress

    def place_at(self, length: int) -> SnapshotPlace | None:
        return self.places.get(length, None if length % self.interval else SnapshotPlace.INTERVAL)

    def next_length(self, after: int) -> int:
        later = (length for length in self.places if length > after)
        return min([after + self.interval - after % self.interval, *later])
